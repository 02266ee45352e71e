"""Startup imports, exit codes and --verbose."""

import logging
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from fungiclef import cli
from support import FUNGICLEF_COMMAND, PROJECT_ROOT, create_scores, run_command, run_process, save_scores

ALL_HELP_SCRIPT = """
from contextlib import suppress
from fungiclef import cli
for name in cli.COMMANDS:
    with suppress(SystemExit):
        cli.execute([name, "--help"])
"""


def list_imported_modules(*arguments, **kwargs):
    result = run_process(sys.executable, "-X", "importtime", *arguments, **kwargs)
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_of_all_commands_imports_no_heavy_library():
    assert not {"torch", "pandas", "scipy"} & list_imported_modules("-c", ALL_HELP_SCRIPT)


@pytest.mark.parametrize("script", sorted(path.name for path in PROJECT_ROOT.glob("*.py")))
def test_help_of_script_imports_no_heavy_library(script):
    assert not {"torch", "pandas", "scipy"} & list_imported_modules(PROJECT_ROOT / script, "--help")


def test_commands_after_inference_do_not_import_torch(tmp_path):
    save_scores(create_scores(np.eye(3), labels=[0, 1, 1]), tmp_path / "a.npz")
    ensemble_modules = list_imported_modules(
        PROJECT_ROOT / "ensemble.py", "a.npz", "a.npz", "--out", "b.npz", cwd=tmp_path
    )
    assert not {"torch", "pandas", "scipy", "pydantic"} & ensemble_modules
    for script, *arguments in (
        ("postprocess.py", "b.npz", "--out", "submission.csv"),
        ("evaluate.py", "submission.csv", "--truth", "submission.csv"),
        ("analyze_overlap.py", "a.npz", "b.npz", "--out", "report"),
    ):
        assert "torch" not in list_imported_modules(PROJECT_ROOT / script, *arguments, cwd=tmp_path)


@pytest.mark.parametrize(
    "command_line",
    [
        "check missing",
        "ensemble missing.npz --out b.npz",
        "postprocess . --out submission.csv",
        "evaluate missing.csv",
        "train --config missing --data . --out run",
        "infer --ckpt run",
        "check --data a --data b",
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_code_2(command_line, tmp_path):
    result = run_process(*FUNGICLEF_COMMAND, *command_line.split(), cwd=tmp_path)
    assert result.returncode == cli.EXIT_ERROR
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1


def test_verbose_enables_debug_logging_for_one_command(monkeypatch):
    package_logger = logging.getLogger("fungiclef")
    levels = []
    record_level = Mock(side_effect=lambda *_, **__: levels.append(package_logger.level))
    monkeypatch.setattr("fungiclef.api.ensemble.ensemble", record_level)
    run_command("ensemble", "a.npz", "--out", "b.npz", "--verbose")
    run_command("ensemble", "a.npz", "--out", "b.npz")
    assert levels == [logging.DEBUG, logging.INFO]
