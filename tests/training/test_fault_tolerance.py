"""Resuming after time limits, signals and failed writes, and the errors of runs that cannot continue."""

import errno
import os
import random
import resource
import signal
import subprocess
import time
from unittest.mock import Mock

import pandas as pd
import pytest
import torch

from fungiclef import cli
from fungiclef.errors import Paused, UserError
from fungiclef.io import TEMPORARY_SUFFIX
from fungiclef.training import progressive
from fungiclef.training.run_directory import RunDirectory
from fungiclef.training.trainer import Trainer
from support import (
    FUNGICLEF_COMMAND,
    METAFORMER_OVERRIDE,
    assert_same_weights,
    build_train_arguments,
    load_weights,
    run_process,
    train_run,
)

# These enable every source of state and randomness: BatchNorm, the EMA, drop path, mixup and accumulation.
STATEFUL_OVERRIDES = (
    METAFORMER_OVERRIDE,
    "train.epochs=3",
    "train.ema=0.9",
    "model.drop_path=0.2",
    "augment.mixup=1",
    "runtime.micro_batch=8",
)


@pytest.fixture(scope="module")
def uninterrupted_run(data_directory, tmp_path_factory):
    return train_run(data_directory, tmp_path_factory.mktemp("uninterrupted"), *STATEFUL_OVERRIDES)


def train_one_step(data_directory, output_directory, *overrides):
    with pytest.raises(Paused):
        train_run(data_directory, output_directory, *overrides, "runtime.max_minutes=1e-6")


def test_resume_after_time_limit_equals_uninterrupted_run(uninterrupted_run, data_directory, tmp_path):
    for _ in range(3):
        train_one_step(data_directory, tmp_path, *STATEFUL_OVERRIDES)
    assert_same_weights(train_run(data_directory, tmp_path, *STATEFUL_OVERRIDES), uninterrupted_run)
    metrics = [RunDirectory(run).read_metrics().drop(columns="photos_per_s") for run in (tmp_path, uninterrupted_run)]
    pd.testing.assert_frame_equal(*metrics)


@pytest.mark.parametrize("backbone", ["test_vit", "test_resnet"])
def test_resume_is_exact_across_end_of_early_phase(backbone, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(progressive, "_MIN_IMAGE_SIZE", 32)
    overrides = (
        f"model.backbone={backbone}",
        "data.image_size=64",
        "train.epochs=1",
        "train.early_share=0.5",
        "train.lr=auto",
        "train.class_balance=0.5",
        "augment.albumentations=[{__class_fullname__: GaussNoise}]",
    )
    for _ in range(3):
        train_one_step(data_directory, tmp_path / "resumed", *overrides)
    runs = [train_run(data_directory, tmp_path / name, *overrides) for name in ("resumed", "uninterrupted")]
    assert_same_weights(*runs)


def test_resume_after_sigterm_and_sigkill_equals_uninterrupted_run(uninterrupted_run, data_directory, tmp_path):
    rng = random.Random(0)
    resume_path = RunDirectory(tmp_path).resume_path
    overrides = (*STATEFUL_OVERRIDES, "runtime.save_minutes=0", "runtime.workers=1")
    command = [*FUNGICLEF_COMMAND, *build_train_arguments(data_directory, tmp_path, *overrides)]
    for signal_number, expected_exit_code in [(signal.SIGTERM, 75), (signal.SIGKILL, -9)]:
        start_time = time.time()
        with subprocess.Popen(command, start_new_session=True) as child:
            while child.poll() is None and not (resume_path.exists() and resume_path.stat().st_mtime > start_time):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
            os.killpg(child.pid, signal_number)
            assert child.wait(60) == expected_exit_code
    assert_same_weights(train_run(data_directory, tmp_path, *STATEFUL_OVERRIDES), uninterrupted_run)
    assert not list(tmp_path.glob(f".*{TEMPORARY_SUFFIX}"))


def test_state_is_saved_before_last_validation(uninterrupted_run, data_directory, tmp_path, monkeypatch):
    validate = Trainer.validate

    def interrupt_last_validation(trainer, model):
        if trainer.step == trainer.dataset.total_steps:
            raise KeyboardInterrupt
        return validate(trainer, model)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "validate", interrupt_last_validation)
        train_run(data_directory, tmp_path, *STATEFUL_OVERRIDES)
    monkeypatch.setattr(Trainer, "train_step", lambda *_: pytest.fail("A step was repeated."))
    assert_same_weights(train_run(data_directory, tmp_path, *STATEFUL_OVERRIDES), uninterrupted_run)


def test_sigterm_after_last_step_stops_before_next_fold(data_directory, tmp_path, monkeypatch):
    validate = Trainer.validate

    def validate_after_sigterm(trainer, model):
        signal.raise_signal(signal.SIGTERM)
        return validate(trainer, model)

    monkeypatch.setattr(Trainer, "validate", validate_after_sigterm)
    with pytest.raises(Paused, match="SIGTERM"):
        train_run(data_directory, tmp_path, "train.epochs=1", "data.cv=true", "data.folds=2")
    assert (tmp_path / "fold0" / "model.safetensors").exists()
    assert not (tmp_path / "fold1" / "run.json").exists()


def test_failed_write_preserves_previous_state(uninterrupted_run, data_directory, tmp_path):
    train_one_step(data_directory, tmp_path, *STATEFUL_OVERRIDES)
    resume_path = RunDirectory(tmp_path).resume_path
    saved_state = resume_path.read_bytes()

    def limit_file_size():
        max_bytes = len(saved_state) // 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    arguments = build_train_arguments(data_directory, tmp_path, *STATEFUL_OVERRIDES)
    result = run_process(*FUNGICLEF_COMMAND, *arguments, preexec_fn=limit_file_size)
    assert result.returncode == 2
    assert str(resume_path) in result.stderr
    assert "Traceback" not in result.stderr
    assert "nanobind" not in result.stderr  # the leak report of triton, which timm imports
    assert resume_path.read_bytes() == saved_state
    assert_same_weights(train_run(data_directory, tmp_path, *STATEFUL_OVERRIDES), uninterrupted_run)


def test_divergence_raises_and_saves_only_finite_weights(data_directory, tmp_path):
    with pytest.raises(UserError, match=r"train\.lr"):
        train_run(data_directory, tmp_path, "train.lr=1e30", "train.warmup_epochs=0", "runtime.save_minutes=0")
    if RunDirectory(tmp_path).checkpoint_path.exists():
        assert all(tensor.isfinite().all() for tensor in load_weights(tmp_path).values())


@pytest.mark.parametrize(
    ("error", "expected"),
    [(torch.OutOfMemoryError(), "runtime.micro_batch"), (OSError(errno.ENOSPC, "No space left"), "No space left")],
)
def test_out_of_memory_or_disk_exits_without_traceback(error, expected, data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "forward_backward", Mock(side_effect=error))
    monkeypatch.setattr("sys.argv", ["fungiclef", *build_train_arguments(data_directory, tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert expected in capsys.readouterr().err
