"""Run and time commands in subprocesses, and print Markdown tables."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
STAGE_PREFIX = "[stage] "  # starts the console line of each stage of a recipe


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_gb: float
    stdout: str

    def parse_json(self):
        """Parse the last line of stdout."""
        return json.loads(self.stdout.splitlines()[-1])


def run_python(*arguments, **environment):
    """Run Python with `arguments` and extra `environment` variables. Exit if it fails."""
    command = [sys.executable, *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        stdout = process.stdout.read()
        _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        sys.exit(f"{stdout}\nFailed: {' '.join(command)}")
    return ProcessResult(time.perf_counter() - start_time, usage.ru_maxrss / 1e6, stdout)


def run_fungiclef(*arguments, **environment):
    return run_python("-m", "fungiclef", *arguments, **environment)


def generate_input(kind, directory, *arguments):
    """Call a generator of inputs.py in a subprocess, because a child inherits its parent's peak memory."""
    run_python(BENCHMARK_DIRECTORY / "inputs.py", kind, directory, *arguments)
    os.sync()  # otherwise the write-back would be timed with the next command
    return directory


def evaluate_submission(submission_path, solution_path, *options):
    return json.loads(run_fungiclef("evaluate", submission_path, *options, "--truth", solution_path, "--json").stdout)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
