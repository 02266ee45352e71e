"""Execute a recipe's stages. A stage reruns if and only if its inputs or outputs have changed."""

import gc
import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fungiclef.api.train import MIN_TIME_LIMIT_MINUTES
from fungiclef.config.loading import validate_config
from fungiclef.config.plugins import list_plugin_files
from fungiclef.config.schema import StrictModel
from fungiclef.errors import Paused, UserError
from fungiclef.io import compute_digest, compute_file_digest, write_text
from fungiclef.provenance import get_code_version
from fungiclef.runtime import set_parent_death_signal
from fungiclef.training.signals import watch_stop_requests

logger = logging.getLogger(__name__)

_SOURCE_ROOT = Path(__file__).parents[2]
_PROJECT_ROOT = _SOURCE_ROOT.parent
_TIME_LIMIT_MESSAGE = "The time limit (--max-minutes) was reached."


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of a recipe, both as a function call and as the equivalent command."""

    command: str
    subject: str
    """The run or file that the stage produces, for the log."""
    action: Callable[[], object]
    arguments: Sequence[object] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    inputs: Sequence[object] = ()
    """Paths, which are hashed by content, and any other values that the result depends on."""
    outputs: Sequence[Path] = ()
    """A stage without outputs always runs, and must itself detect that it has already finished."""
    is_distributed: bool = False
    """With several GPUs, run the command under torchrun instead of calling `action`."""

    @property
    def command_arguments(self) -> list[str]:
        plugin_paths = list_plugin_files() if self.command in ("train", "infer", "export") else []
        plugin_arguments = [f"--plugin={path}" for path in plugin_paths]
        return [*map(str, self.arguments), *_format_options(self.options), *plugin_arguments]


class StageRecord(StrictModel):
    """An entry of stages.json: the fingerprints of a stage's inputs and outputs, and the git commit that ran it."""

    reads: str
    writes: str
    code: str | None


class StageExecutor:
    """Run stages, and record their fingerprints in stages.json so that unchanged stages are skipped.

    Args:
        output_directory: The recipe's output directory, which contains the outputs of all stages.
        device_count: The number of processes of a distributed stage.
        deadline: The `time.monotonic()` value after which no further stage starts.
    """

    def __init__(self, output_directory: Path, device_count: int, deadline: float | None) -> None:
        self._output_directory = output_directory
        self._device_count = device_count
        self._deadline = deadline
        self._records_path = output_directory / "stages.json"
        self._records = self._load_records()
        self._save_records()  # the file also excludes the directory from data discovery

    @property
    def remaining_minutes(self) -> float | None:
        if self._deadline is None:
            return None
        return max((self._deadline - time.monotonic()) / 60, MIN_TIME_LIMIT_MINUTES)

    def is_past_deadline(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def run_stage(self, stage: Stage) -> None:
        """Run `stage` unless it is up to date.

        Raises:
            Paused: If the deadline has passed, or on SIGINT or SIGTERM.
        """
        logger.info("[stage] %s %s", stage.command, stage.subject)
        logger.debug("$ %s", self._format_command(stage))
        if not stage.outputs:
            self._execute_stage(stage)
            return

        key = stage.outputs[0].relative_to(self._output_directory).as_posix()
        input_fingerprint = _compute_fingerprint(stage.inputs)
        record = self._records.get(key)
        if record and record.reads == input_fingerprint and record.writes == _compute_fingerprint(stage.outputs):
            is_from_other_commit = record.code and record.code != get_code_version()
            logger.info("Up to date, skipped.%s", f" Produced by commit {record.code}." if is_from_other_commit else "")
            return
        if self.is_past_deadline():
            raise Paused(_TIME_LIMIT_MESSAGE)

        self._execute_stage(stage)
        self._records[key] = StageRecord(
            reads=input_fingerprint, writes=_compute_fingerprint(stage.outputs), code=get_code_version()
        )
        self._save_records()

    def _execute_stage(self, stage: Stage) -> None:
        if self._uses_torchrun(stage):
            self._launch_torchrun(stage)
        else:
            stage.action()
        gc.collect()
        torch.cuda.empty_cache()

    def _uses_torchrun(self, stage: Stage) -> bool:
        return stage.is_distributed and self._device_count > 1

    def _launch_torchrun(self, stage: Stage) -> None:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
        # The ranks must be able to import the package even if it is not installed.
        script = f"import sys; sys.path.insert(0, {str(_SOURCE_ROOT)!r}); from fungiclef.cli import main; main()"
        rank_command = [sys.executable, "-c", script, stage.command, *stage.command_arguments]
        if logger.isEnabledFor(logging.DEBUG):
            rank_command.append("--verbose")
        exit_code = run_subprocess([*launcher, f"--nproc-per-node={self._device_count}", *rank_command])
        if exit_code and self.is_past_deadline():
            raise Paused(_TIME_LIMIT_MESSAGE)
        if exit_code:
            raise UserError(
                f"The {stage.command} stage exited with code {exit_code}, for the reason above. "
                "Repeat the command to resume."
            )

    def _format_command(self, stage: Stage) -> str:
        """Return the shell command that repeats `stage`."""
        launcher = f"torchrun --nproc-per-node {self._device_count}" if self._uses_torchrun(stage) else "python"
        script = f"{stage.command.replace('-', '_')}.py"
        has_script = Path.cwd() == _PROJECT_ROOT and Path(script).is_file()
        program = script if has_script else f"-m fungiclef {stage.command}"
        return f"{launcher} {program} {shlex.join(stage.command_arguments)}"

    def _load_records(self) -> dict[str, StageRecord]:
        if not self._records_path.exists():
            return {}
        stored = json.loads(self._records_path.read_bytes())
        return {key: validate_config(StageRecord, record, str(self._records_path)) for key, record in stored.items()}

    def _save_records(self) -> None:
        write_text(self._records_path, json.dumps(self._records, indent=1, default=StageRecord.model_dump))


def run_subprocess(command: list[str]) -> int:
    """Run `command` and return its exit code. It receives SIGTERM if this process is signaled or killed.

    Raises:
        Paused: After SIGINT or SIGTERM, once the subprocess has saved its state and exited.
    """
    terminate_with_parent = partial(set_parent_death_signal, signal.SIGTERM, os.getpid())
    with (
        watch_stop_requests(time.monotonic(), max_minutes=None) as should_stop,
        # In a new session, torchrun gets a signal to the process group only once. A second interrupts its shutdown.
        subprocess.Popen(command, start_new_session=True, preexec_fn=terminate_with_parent) as child,
    ):
        while child.poll() is None and not should_stop():
            time.sleep(0.1)
        child.terminate()
        return child.wait()


def _compute_fingerprint(values: Sequence[object]) -> str:
    """Return a digest of `values`, in which a path counts as its file's content, or as False if there is no file."""
    return compute_digest(
        [(value.is_file() and compute_file_digest(value)) if isinstance(value, Path) else value for value in values]
    )


def _format_options(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield the command-line arguments for keyword arguments. None and False are omitted."""
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            for key, item in value.items():
                yield from (flag, f"{key}={item}")
        elif isinstance(value, list):
            yield from (flag, *map(str, value))
        elif value is True:
            yield flag
        elif value is not None and value is not False:
            yield from (flag, str(value))
