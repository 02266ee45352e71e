"""The demo, started as a new user starts it."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import fungiclef
from api_support import BLOCK_NETWORK_SCRIPT
from support import PROJECT_ROOT, read_predictions, run_process

SMALL_DEMO_OVERRIDES = (
    "data.image_size=32",
    "train.epochs=10",
    "recipe.second_round.set=[train.epochs=2,train.lr=5e-4]",
)


class DemoResult(NamedTuple):
    directory: Path
    stdout: str


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("demo")
    environment = os.environ | {"PYTHON": sys.executable}
    result = run_process(
        "bash", PROJECT_ROOT / "run_all.sh", *SMALL_DEMO_OVERRIDES, cwd=working_directory, env=environment
    )
    assert result.returncode == 0, result.stderr
    return DemoResult(working_directory / "runs" / "demo", result.stdout)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_demo_runs_every_stage_and_detects_unknowns(demo):
    report = fungiclef.evaluate(demo.directory / "submission.csv", truth=demo.directory / "data" / "solution.csv")
    assert report["macro_f1"] > 0.6
    assert report["unknown_recall"] > 0.2
    assert report["unknown_precision"] > 0.2
    assert (demo.directory / "round1" / "pseudo-labels.csv").exists()
    assert (demo.directory / "overlap" / "index.html").exists()

    stage_lines = [line for line in demo.stdout.splitlines() if line.startswith("[stage] ")]
    assert stage_lines[0] == "[stage] train demo_metaformer"
    assert {line.split()[1] for line in stage_lines} == {"train", "infer", "postprocess", "export", "analyze-overlap"}
    assert "--ckpt" not in demo.stdout  # the stages' commands require --verbose
    for text in ("synthetic", "Plan:", "metaformer_nano", f"{report['macro_f1']:.4f}", "index.html"):
        assert text in demo.stdout


def test_export_reproduces_the_submission_offline(demo, tmp_path):
    shutil.copy(demo.directory / "model.safetensors", tmp_path)
    data_directory = demo.directory / "data"
    modification_times = get_modification_times(data_directory)
    script = BLOCK_NETWORK_SCRIPT + "from fungiclef.cli import main; main()"
    arguments = ("infer", "--ckpt", tmp_path, "--data", data_directory, "--out", tmp_path / "submission.csv")
    environment = os.environ | {"HF_HUB_OFFLINE": "0", "FUNGICLEF_CACHE": os.devnull}

    result = run_process(sys.executable, "-c", script, *arguments, env=environment)
    assert result.returncode == 0, result.stderr
    assert "NETWORK" not in result.stdout
    assert read_predictions(tmp_path / "submission.csv") == read_predictions(demo.directory / "submission.csv")
    assert get_modification_times(data_directory) == modification_times
