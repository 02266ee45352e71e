"""Console logging.

Library modules log to `logging.getLogger(__name__)`: INFO for progress and results, WARNING for warnings and DEBUG for
the rest. The command line and the entry points of the Python API install the handler; importing the package does not.
To silence the package, call `logging.getLogger("fungiclef").setLevel(logging.WARNING)`.
"""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

ALL_RANKS = {"all_ranks": True}
"""Pass as `extra=` to show a record on every rank of a distributed job, not only on rank 0."""

_package_logger = logging.getLogger("fungiclef")


class _ConsoleHandler(logging.Handler):
    """Write warnings and errors to stderr, and other records to stdout.

    The streams are looked up for each record, because notebooks and pytest replace them.
    """

    use_stderr_only = False

    def emit(self, record: logging.LogRecord) -> None:
        is_for_all_ranks = record.levelno >= logging.ERROR or getattr(record, "all_ranks", False)
        if not (is_for_all_ranks or _is_main_process()) or _is_shown_by_root_logger(record):
            return
        is_warning = record.levelno >= logging.WARNING
        prefix = f"{record.levelname.lower()}: " if is_warning else ""
        stream = sys.stderr if is_warning or self.use_stderr_only else sys.stdout
        try:
            _write_line(prefix + self.format(record), stream)
        except BrokenPipeError:
            raise  # as with print, a closed pipe ends the command
        except Exception:
            self.handleError(record)


_console_handler = _ConsoleHandler()


def configure_logging(verbose: bool | None = None) -> None:
    """Install the console handler. Repeated calls install it once.

    Args:
        verbose: True selects DEBUG and False selects INFO. None keeps a level that is already set, or selects INFO.
    """
    _package_logger.addHandler(_console_handler)
    if verbose is not None or _package_logger.level == logging.NOTSET:
        _package_logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def with_console_logging[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate an entry point of the Python API, so that it calls `configure_logging` first."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        configure_logging()
        return function(*args, **kwargs)

    return wrapper


@contextmanager
def redirect_console_to_stderr() -> Iterator[None]:
    """Write all records to stderr, for a command whose stdout is machine-readable."""
    previous_value = _console_handler.use_stderr_only
    _console_handler.use_stderr_only = True
    try:
        yield
    finally:
        _console_handler.use_stderr_only = previous_value


def is_progress_enabled() -> bool:
    """Return True if this process should draw progress bars."""
    return _is_main_process() and _package_logger.isEnabledFor(logging.INFO)


def _is_main_process() -> bool:
    """Read the rank from the launcher's variables, which are set before torch is imported."""
    if "WORLD_SIZE" in os.environ:
        return os.environ.get("RANK", "0") == "0"
    if "SLURM_PTY_PORT" in os.environ:  # an interactive shell
        return True
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return os.environ["OMPI_COMM_WORLD_RANK"] == "0"
    return "SLURM_STEP_NUM_TASKS" not in os.environ or os.environ.get("SLURM_PROCID", "0") == "0"


def _is_shown_by_root_logger(record: logging.LogRecord) -> bool:
    """Return True if the application has a console handler, as after `logging.basicConfig`, that prints `record`."""
    console_streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return _package_logger.propagate and any(
        isinstance(handler, logging.StreamHandler)
        and handler.stream in console_streams
        and record.levelno >= handler.level
        for handler in logging.root.handlers
    )


def _write_line(line: str, stream: TextIO) -> None:
    if tqdm_module := sys.modules.get("tqdm.std"):  # without the import there is no progress bar to redraw
        tqdm_module.tqdm.write(line, file=stream)
    else:
        stream.write(line + "\n")
    stream.flush()
