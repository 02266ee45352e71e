"""Run small networks through every code path that differs on a GPU, and check the results. It also runs on a CPU.

Arguments name checks to skip.
"""

import contextlib
import io
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.cli import execute
from fungiclef.data.synthetic import generate_synthetic_dataset
from fungiclef.errors import Paused
from fungiclef.inference.optimize import optimize_for_inference
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores

BACKBONES = {"ConvNeXt": "test_convnext", "ResNet": "test_resnet", "ViT": "test_vit", "MetaFormer": "metaformer_nano"}
RELATIVE_TOLERANCE = 0.1


class Fixture:
    """A small data set and the commands on it. The micro-batch size is left to the automatic choice."""

    def __init__(self, directory):
        self.directory = directory
        self.data_directory = directory / "data"
        generate_synthetic_dataset(self.data_directory, num_species=6, max_observations=10)

    def train(self, name, *overrides):
        run = self.directory / name
        output = self._execute("train", "--config", "demo_convnext", "--out", run, "train.epochs=3", *overrides)
        assert "torch.compile failed" not in output, output
        return run

    def predict_logits(self, run, precision):
        path = run / f"{precision}.csv"
        self._execute("infer", "--ckpt", run, "--tta", "flip", "--precision", precision, "--out", path)
        return Scores.load(path.with_suffix(".npz")).logits

    def _execute(self, command, *arguments):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            execute([command, "--data", self.data_directory, *arguments])
        return output.getvalue()


def assert_loss_decreases(run):
    losses = pd.read_csv(run / "metrics.csv")["loss"]
    assert np.isfinite(losses).all() and losses.iloc[-1] < losses.iloc[0], f"the losses were {losses.tolist()}"


def assert_logits_close(actual, expected):
    error = np.abs(actual - expected).mean() / expected.std()
    assert error < RELATIVE_TOLERANCE, f"the mean difference is {error:.3f} standard deviations"


def check_half_precision(fixture, backbone, precision):
    """Train with mixup and an EMA, and compare the predictions with those in fp32."""
    overrides = [f"model.backbone={backbone}", f"train.precision={precision}", "augment.mixup=0.1", "train.ema=0.9"]
    run = fixture.train(f"{backbone}-{precision}", *overrides)
    assert_loss_decreases(run)
    assert_logits_close(fixture.predict_logits(run, precision), fixture.predict_logits(run, "fp32"))


def check_resume(fixture):
    """GPU reductions are not deterministic, so the two runs are compared with a tolerance."""
    overrides = ["model.backbone=test_resnet", "train.precision=fp32"]
    with contextlib.suppress(Paused):
        fixture.train("paused", *overrides, "runtime.max_minutes=1e-6")
        raise AssertionError("the run did not pause")
    resumed_run = fixture.train("paused", *overrides)
    reference_run = fixture.train("uninterrupted", *overrides)
    assert_logits_close(fixture.predict_logits(resumed_run, "fp32"), fixture.predict_logits(reference_run, "fp32"))


def check_probe(fixture):
    run = fixture.train("probe", "model.backbone=test_vit", "probe.heads=[prototypes]")
    assert np.isfinite(fixture.predict_logits(run, "auto")).all()


def check_compile(fixture):
    """Compile MetaFormer, whose attention has a bias, for training and for inference."""
    run = fixture.train("compiled", "model.backbone=metaformer_nano", "runtime.compile=true")
    assert_loss_decreases(run)
    runtime = Runtime.initialize()
    model = Checkpoint.load(run).models[0]
    images = torch.randn(8, 3, 64, 64, device=runtime.device)
    metadata = torch.randn(8, sum(model.metadata_encoder.group_dims), device=runtime.device)
    eager = optimize_for_inference(model.network, runtime)
    compiled = optimize_for_inference(model.network, runtime, compiled_batch_size=8)
    with torch.no_grad(), runtime.autocast():
        actual, expected = (network.predict(images, metadata)[0].cpu().numpy() for network in (compiled, eager))
    assert not compiled.backbone.forward.failed
    assert_logits_close(actual, expected)


def list_checks(runtime):
    supports_bf16 = not runtime.is_cuda or runtime.dtype == torch.bfloat16
    checks = {
        f"{family} in {precision}": partial(check_half_precision, backbone=backbone, precision=precision)
        for family, backbone in BACKBONES.items()
        for precision in (("bf16", "fp16") if supports_bf16 else ("fp16",))
    }
    checks |= {"resume": check_resume, "probe": check_probe}
    if runtime.can_compile or not runtime.is_cuda:
        checks["compile"] = check_compile
    return checks


def format_failure(error):
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_checks(directory, skipped_names=()):
    """Return "ok" or the failure for each check."""
    fixture = Fixture(directory)
    results = {}
    for name, check in list_checks(Runtime.initialize()).items():
        if name in skipped_names:
            continue
        try:
            check(fixture)
            results[name] = "ok"
        except Exception as error:  # one failure must not hide the others
            results[name] = format_failure(error)
    return results


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        results = run_checks(Path(temporary_directory), skipped_names=sys.argv[1:])
    print(f"On {Runtime.initialize().device}")
    for name, result in results.items():
        print(f"{name}: {result}")
    sys.exit(set(results.values()) != {"ok"})


if __name__ == "__main__":
    main()
