"""The console handler."""

import logging
import sys

import pytest
from tqdm import tqdm

from fungiclef.log import ALL_RANKS, configure_logging, is_progress_enabled, redirect_console_to_stderr
from support import run_process

package_logger = logging.getLogger("fungiclef")
logger = logging.getLogger("fungiclef.example")


@pytest.fixture(autouse=True)
def console_logging():
    configure_logging(verbose=False)


def test_each_record_is_printed_once_on_the_stream_of_its_level(capsys, caplog):
    configure_logging()
    logger.debug("a")
    logger.info("b")
    logger.warning("c")
    assert capsys.readouterr() == ("b\n", "warning: c\n")
    assert caplog.messages == ["b", "c"]


def test_verbose_prints_debug_records(capsys):
    configure_logging(verbose=True)
    logger.debug("a")
    assert capsys.readouterr().out == "a\n"


def test_api_call_keeps_the_level_that_the_user_set(capsys):
    package_logger.setLevel(logging.WARNING)
    configure_logging()
    logger.info("a")
    assert capsys.readouterr().out == ""
    assert not is_progress_enabled()


@pytest.mark.parametrize(
    "environment",
    [
        {"WORLD_SIZE": "2", "RANK": "1"},
        {"OMPI_COMM_WORLD_RANK": "1"},
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"},
    ],
    ids=["torchrun", "mpirun", "srun"],
)
def test_other_ranks_print_only_errors_and_marked_records(environment, monkeypatch, capsys):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    logger.info("a")
    logger.warning("b")
    logger.info("c", extra=ALL_RANKS)
    logger.error("d")
    assert capsys.readouterr() == ("c\n", "error: d\n")
    assert not is_progress_enabled()


def test_redirect_applies_only_inside_the_block(capsys):
    with redirect_console_to_stderr():
        logger.info("a")
    logger.info("b")
    assert capsys.readouterr() == ("b\n", "a\n")


def test_record_is_not_duplicated_by_a_root_console_handler(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    logger.info("a")
    assert capsys.readouterr() == ("", "a\n")


def test_progress_bar_is_redrawn_after_a_record(capsys):
    with tqdm(total=1, bar_format="bar", file=sys.stderr):
        logger.warning("a")
        assert capsys.readouterr().err.endswith("\rwarning: a\n\rbar")


def test_import_installs_no_handler():
    program = "import logging, fungiclef, fungiclef.log; assert not logging.getLogger('fungiclef').handlers"
    assert run_process(sys.executable, "-c", program).returncode == 0
