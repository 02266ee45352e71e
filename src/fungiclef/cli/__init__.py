"""The command line.

Each command's module defines `add_arguments(parser)` and `run_command(args)`. It imports torch and pandas only inside
`run_command`, so that `--help` is instant.
"""

import argparse
import gc
import logging
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from fungiclef.config.plugins import load_plugin
from fungiclef.errors import Paused, UserError
from fungiclef.log import configure_logging

COMMANDS = {
    "run": "run a whole recipe, from a data directory to a submission",
    "check": "validate a data directory and report all its problems",
    "train": "fine-tune a model, or fit a probe on frozen embeddings",
    "infer": "write a submission and its scores, or classify images",
    "ensemble": "combine scores files",
    "postprocess": "turn scores into a submission",
    "evaluate": "score or compare submissions, scores files and runs",
    "analyze-overlap": "report the overlap of the models' errors, and which models to combine",
    "export": "bundle models and their decision into one file for offline use",
    "runs": "rank runs by their validation score",
    "split": "export the folds for an external trainer",
    "import": "create a run from an external trainer's logits or probabilities",
    "convert": "convert a checkpoint of the 2022 winner's code",
    "submissions": "list submissions, and record leaderboard scores",
}
EXIT_ERROR = 2
EXIT_PAUSED = 75
EXIT_INTERRUPTED = 130

_PLUGIN_COMMANDS = ("run", "train", "infer", "export")  # the others build no network
_OUT_OF_MEMORY_MESSAGE = (
    "The GPU ran out of memory. In training, lower runtime.micro_batch or set runtime.gradient_checkpointing=true; "
    "the run resumes with the same effective batch size. In inference, lower --batch-size."
)


class _StoreOnceAction(argparse.Action):
    """Concatenate a repeated list option and reject other repeats, of which argparse would keep only the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        previous = getattr(namespace, self.dest, self.default)
        if flag and previous is not self.default:
            if isinstance(value, list):
                value = previous + value
            elif value != previous:
                raise UserError(f"{flag} takes one value, but is given twice: {previous} and {value}.")
        setattr(namespace, self.dest, value)


def execute(argv: Sequence[object]) -> None:
    """Run a command in this process. Unlike `main`, raise its errors instead of exiting.

    Args:
        argv: The command's name and its arguments, which are converted to strings.

    Example:
        >>> fungiclef.cli.execute(["infer", "--ckpt", "runs/a", "--data", "DATA"])
    """
    name, *arguments = map(str, argv)
    module = import_module(f"fungiclef.cli.{name.replace('-', '_')}")
    summary = COMMANDS[name]
    parser = argparse.ArgumentParser(f"fungiclef {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    parser.register("action", None, _StoreOnceAction)
    module.add_arguments(parser)
    if name in _PLUGIN_COMMANDS:
        plugin_help = "a Python file that registers methods or losses; repeat it for several"
        parser.add_argument("--plugin", type=Path, action="append", default=[], metavar="FILE.py", help=plugin_help)
    parser.add_argument("--verbose", action="store_true", help="also log debug messages")
    args = parser.parse_intermixed_args(arguments)
    args.command = shlex.join(["fungiclef", name, *arguments])
    with _console_logging(args.verbose):
        for path in getattr(args, "plugin", []):
            load_plugin(path)
        module.run_command(args)


def main(command: str | None = None) -> None:
    """Run the command in `sys.argv`, and convert expected errors to a message and an exit code.

    Args:
        command: The command's name, for a script that does not take it as its first argument.
    """
    argv = _remove_launcher_arguments(([command] if command else []) + sys.argv[1:])
    _validate_command_name(argv)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch and timm creates many long-lived objects. At the default threshold, collection takes a third of
    # the startup time. Do not add gc.freeze(): triton's frozen objects make nanobind print a leak report at exit.
    gc.set_threshold(100_000)
    warnings.filterwarnings("ignore", module="PIL")  # about corrupt EXIF and large images, both of which are decoded
    try:
        execute(argv)
    except Paused as pause:
        _exit_with_message(f"{pause} Repeat the command to resume.", EXIT_PAUSED)
    except KeyboardInterrupt:
        _exit_with_message("Interrupted. Repeat the command to resume.", EXIT_INTERRUPTED)
    except UserError as error:
        _exit_with_message(f"error: {error}", EXIT_ERROR)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        _exit_with_message(f"error: {reason}", EXIT_ERROR)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, because this module must not import torch
            raise
        _exit_with_message(f"error: {_OUT_OF_MEMORY_MESSAGE}", EXIT_ERROR)
    _destroy_process_group()


@contextmanager
def _console_logging(verbose: bool) -> Iterator[None]:
    """Enable console logging. --verbose applies to one command only, since `execute` may be called again."""
    configure_logging()
    package_logger = logging.getLogger("fungiclef")
    previous_level = package_logger.level
    if verbose:
        package_logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)


def _remove_launcher_arguments(argv: list[str]) -> list[str]:
    """Remove --local-rank, which some launchers pass in addition to setting LOCAL_RANK."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--local-rank", "--local_rank")
    _, remaining_arguments = parser.parse_known_args(argv)
    return remaining_arguments


def _validate_command_name(argv: list[str]) -> None:
    """Exit with the list of commands unless `argv` starts with one."""
    listing = "\n".join(f"  {name:16} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser("fungiclef", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below; each takes --help")
    parser.parse_args(argv[:1] or ["--help"])


def _destroy_process_group() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(exit_code)
