"""Dataloader workers start from a script without a main guard, and exit when the trainer is killed."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

from support import TINY_OVERRIDES, linux_only, write_file

# Like the examples in docs/python.md, it has no main guard. It blocks while the workers hold unsent batches.
TRAINING_SCRIPT = """
import multiprocessing, time
import fungiclef
from fungiclef.training import dataloader
from fungiclef.training.trainer import Trainer

def report_workers(self, batches):
    next(iter(batches))
    print("workers", *(worker.pid for worker in multiprocessing.active_children()), flush=True)
    time.sleep(600)

Trainer.train_step = report_workers
# Without shared memory, the batches fill the pipe.
dataloader._MIN_SHARED_MEMORY_BYTES = 0
dataloader._get_free_shared_memory = lambda: 0
fungiclef.train("demo_convnext", data={data!r}, out={out!r}, overrides={overrides!r})
"""
EXIT_TIMEOUT_SECONDS = 20


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@linux_only
def test_workers_of_unguarded_script_exit_when_trainer_is_killed(data_directory, tmp_path):
    overrides = [*TINY_OVERRIDES, "runtime.workers=2"]
    source = TRAINING_SCRIPT.format(data=str(data_directory), out=str(tmp_path / "run"), overrides=overrides)
    script_path = write_file(tmp_path / "script.py", source)
    with subprocess.Popen([sys.executable, script_path], stdout=subprocess.PIPE) as trainer:
        worker_pids = next((line.split()[1:] for line in trainer.stdout if line.startswith(b"workers")), [])
        workers = [psutil.Process(int(pid)) for pid in worker_pids]
        trainer.kill()

    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.01)
    orphans = list(filter(is_running, workers))
    for orphan in orphans:
        orphan.kill()
    assert len(workers) == 2
    assert not orphans
