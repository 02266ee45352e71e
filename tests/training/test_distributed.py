"""Two ranks under torchrun, with the gloo backend."""

import contextlib
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from fungiclef.errors import Paused
from fungiclef.scores import Scores
from support import (
    PROJECT_ROOT,
    RESNET_OVERRIDE,
    assert_same_weights,
    build_train_arguments,
    infer_scores,
    run_process,
    train_run,
    write_file,
)

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
BATCH_OVERRIDES = ("train.batch_size=15", "runtime.micro_batch=3")
PAUSE_AFTER_ONE_STEP = "runtime.max_minutes=1e-6"
INFER_OPTIONS = ("--batch-size", "2", "--precision", "fp32")
VARIANTS = {
    **{method: f"model.method={method}" for method in ("res50plus", "maxent", "mpncov", "wsdan", "s3n", "dcl")},
    "probe": "probe.heads=[prototypes]",
    "warm_start": "train.warm_start=true",
    "prototype_blend": "train.prototype_blend=0.5",
}
SCRIPT = """
from contextlib import suppress

from fungiclef.cli import execute
from fungiclef.errors import Paused

for arguments in {commands}:
    with suppress(Paused):
        execute(arguments)
"""


@pytest.fixture(scope="module")
def distributed_outputs(trained_run, data_directory, tmp_path_factory):
    """Run the commands of several tests in one launch, which is slow. Return the output directory and stdout."""
    directory = tmp_path_factory.mktemp("distributed")
    variant_overrides = (RESNET_OVERRIDE, "train.epochs=1", "train.batch_size=40")
    infer_arguments = ["--ckpt", trained_run, "--data", data_directory, "--out", directory / "submission.csv"]
    commands = [
        build_train_arguments(data_directory, directory / "paused", *BATCH_OVERRIDES, PAUSE_AFTER_ONE_STEP),
        ["infer", *map(str, infer_arguments), *INFER_OPTIONS],
    ]
    for name, override in VARIANTS.items():
        commands.append(build_train_arguments(data_directory, directory / name, *variant_overrides, override))
    result = run_process(*TORCHRUN, write_file(directory / "script.py", SCRIPT.format(commands=commands)))
    assert result.returncode == 0, result.stderr
    return directory, result.stdout


def test_distributed_step_equals_single_process_step(distributed_outputs, data_directory, tmp_path):
    runs = [tmp_path, distributed_outputs[0] / "paused"]
    with pytest.raises(Paused):
        train_run(data_directory, tmp_path, *BATCH_OVERRIDES, PAUSE_AFTER_ONE_STEP)
    expected, actual = (load_file(run / "resume.safetensors") for run in runs)
    assert torch.equal(actual["loss.counts"], expected["loss.counts"])
    assert 12 < actual["loss.counts"].sum() <= 15  # one global batch
    del expected["tally"], actual["tally"]  # the epoch statistics are per rank
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    assert_same_weights(*(train_run(data_directory, run, *BATCH_OVERRIDES) for run in runs), tolerance=5e-3)


def test_distributed_inference_scores_each_image_once(distributed_outputs, trained_run, data_directory, tmp_path):
    directory, stdout = distributed_outputs
    expected = infer_scores(trained_run, data_directory, tmp_path / "submission.csv", *INFER_OPTIONS)
    actual = Scores.load(directory / "submission.npz")
    assert actual.image_ids.tolist() == expected.image_ids.tolist()
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-4)
    lines = [line for line in stdout.splitlines() if "submission.csv" in line]
    assert lines
    assert len(lines) == len(set(lines))  # only the main process logs


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_trains_on_two_ranks(name, distributed_outputs):
    assert np.ptp(Scores.load(distributed_outputs[0] / name / "val.npz").logits) > 0


def test_killed_rank_terminates_job(data_directory, tmp_path):
    arguments = build_train_arguments(data_directory, tmp_path, "train.epochs=10000")[1:]
    with subprocess.Popen([*TORCHRUN, PROJECT_ROOT / "train.py", *arguments], stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not (tmp_path / "metrics.csv").exists():
            time.sleep(0.05)
        ranks = psutil.Process(job.pid).children()
        try:
            ranks[-1].kill()
            assert job.wait(60) != 0
            _, running_ranks = psutil.wait_procs(ranks, 5)
            assert not running_ranks
        finally:
            for rank in ranks:
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()
