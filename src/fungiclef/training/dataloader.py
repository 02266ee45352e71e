"""Workers that prefetch training batches and never outlive the trainer.

On Linux they are forked processes. Elsewhere fork is unsafe or unavailable, so they are threads. Under spawn or
forkserver, each worker would import torch again (about 500 MB) and rerun a script that has no main guard.
"""

import logging
import math
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fungiclef.errors import UserError
from fungiclef.runtime import Runtime, set_parent_death_signal
from fungiclef.training.batches import BatchDataset, MicroBatch, MicroBatchSpec
from fungiclef.training.signals import STOP_SIGNALS

logger = logging.getLogger(__name__)

_CAN_FORK = sys.platform == "linux"
_PREFETCH_FACTOR = 2  # batches per worker
_SIGCHLD_TIMEOUT_SECONDS = 2
_MAX_WORKERS = 12
_MIN_SHARED_MEMORY_BYTES = 2**20  # for the semaphores of the worker queues
_SHARED_MEMORY_PATH = Path("/dev/shm")


@contextmanager
def open_dataloader(
    dataset: BatchDataset, start_step: int, micro_batch_size: int, runtime: Runtime
) -> Iterator[Iterator[MicroBatch]]:
    """Yield an iterator over this rank's micro-batches, from `start_step` to the end of the run.

    Raises:
        UserError: If a worker process dies. The message gives the likely cause.
    """
    specs = dataset.iter_specs(start_step, micro_batch_size, runtime.rank, runtime.world_size)
    num_workers = _get_num_workers(dataset.config.runtime.workers, runtime)
    if not num_workers:
        yield (dataset[spec] for spec in specs)
        return
    load_in_workers = _load_in_processes if _CAN_FORK else _load_in_threads
    with load_in_workers(dataset, specs, num_workers, pin_memory=runtime.is_cuda) as batches:
        yield batches


def _get_num_workers(num_workers: int | None, runtime: Runtime) -> int:
    if num_workers is None:
        # Without a GPU, the network makes better use of the cores.
        num_workers = min(runtime.num_cpu_cores, _MAX_WORKERS) if runtime.is_cuda else runtime.num_cpu_cores // 8
    if num_workers and _get_free_shared_memory() < _MIN_SHARED_MEMORY_BYTES:
        logger.warning("%s is full, so images load without workers. In Docker, raise --shm-size.", _SHARED_MEMORY_PATH)
        return 0
    return num_workers


@contextmanager
def _load_in_processes(
    dataset: BatchDataset, specs: Iterator[MicroBatchSpec], num_workers: int, pin_memory: bool
) -> Iterator[Iterator[MicroBatch]]:
    dataloader = DataLoader(
        _WorkerDataset(dataset),
        batch_size=None,
        sampler=specs,
        num_workers=num_workers,
        prefetch_factor=_PREFETCH_FACTOR,
        collate_fn=_prepare_for_transfer,
        pin_memory=pin_memory,
        worker_init_fn=partial(_initialize_worker, os.getpid()),
        multiprocessing_context="fork",
    )
    failure_codes: list[int] = []
    try:
        with ExitStack() as stack:
            with _block_stop_signals(), warnings.catch_warnings():
                # Python warns because torch has threads. The workers acquire none of those threads' locks.
                warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
                iterator = iter(dataloader)
                stack.callback(lambda: failure_codes.extend(_shut_down_workers(iterator)))
            yield _receive_batches(iterator)
    except (RuntimeError, OSError, EOFError):  # a dead worker surfaces as any of these, anywhere in training
        if failure_codes:
            raise UserError(_describe_worker_exit(failure_codes[0], num_workers)) from None
        raise


@contextmanager
def _load_in_threads(
    dataset: BatchDataset, specs: Iterator[MicroBatchSpec], num_workers: int, pin_memory: bool
) -> Iterator[Iterator[MicroBatch]]:
    thread_state = threading.local()

    def initialize_thread() -> None:
        thread_state.dataset = dataset.copy_for_thread()

    def load_batch(spec: MicroBatchSpec) -> MicroBatch:
        batch = thread_state.dataset[spec]
        return batch._replace(images=batch.images.pin_memory()) if pin_memory else batch

    def prefetch_batches() -> Iterator[MicroBatch]:
        futures = deque(pool.submit(load_batch, spec) for spec in islice(specs, _PREFETCH_FACTOR * num_workers))
        while futures:
            futures.extend(pool.submit(load_batch, spec) for spec in islice(specs, 1))
            yield futures.popleft().result()

    pool = ThreadPoolExecutor(num_workers, initializer=initialize_thread)
    try:
        yield prefetch_batches()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM. Workers forked in the block inherit the mask, so neither signal ever reaches them.

    A terminal or a scheduler signals the whole process group, and the trainer needs batches until it has saved.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(trainer_pid: int, _worker_id: int) -> None:
    # torch's watchdog is not enough: an orphan can block forever on a full pipe, while it holds the run's lock.
    set_parent_death_signal(signal.SIGKILL, trainer_pid)
    cv2.setNumThreads(0)


def _shut_down_workers(iterator: Any) -> list[int]:
    """Stop the workers of a DataLoader iterator, and return the exit codes of those that had already failed."""
    with suppress(RuntimeError):  # torch's SIGCHLD handler raises for each dead worker
        iterator._shutdown_workers()
    failure_codes = [worker.exitcode for worker in iterator._workers if worker.exitcode]
    for worker in iterator._workers:
        worker.kill()  # at exit, Python would send SIGTERM, which workers block, and then wait forever
        worker.join()
    return failure_codes


def _describe_worker_exit(exit_code: int, num_workers: int) -> str:
    if exit_code == -signal.SIGKILL:
        cause = "was killed by SIGKILL, which the system sends when it runs out of memory"
        remedy = f"Lower runtime.workers (currently {num_workers})"
    elif exit_code == -signal.SIGBUS:
        cause = f"was killed by SIGBUS, which usually means that {_SHARED_MEMORY_PATH} is full"
        remedy = f"Enlarge it (Docker's --shm-size) or lower runtime.workers (currently {num_workers})"
    else:
        cause = f"exited with status {exit_code}"
        if exit_code < 0:
            cause = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        remedy = "If it recurs, set runtime.workers=0 and PYTHONFAULTHANDLER=1 to get a traceback"
    return f"A data loader worker {cause}. {remedy}. The same command resumes the run."


class _WorkerDataset(Dataset):
    """Return a UserError instead of raising it, because torch would add the worker's traceback to its message."""

    def __init__(self, dataset: BatchDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, spec: MicroBatchSpec) -> MicroBatch | UserError:
        try:
            return self.dataset[spec]
        except UserError as error:
            return error


class _PickledTensor:
    """Unpickles as a tensor, but is sent by value through the pipe rather than through shared memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.array,)


def _prepare_for_transfer(result: Any) -> Any:
    """Move the images to shared memory if they fit, and send every other tensor by value.

    torch would move tensors to shared memory in a feeder thread, which silently drops the batch if that is full.
    """
    if isinstance(result, UserError):
        return result
    if _get_free_shared_memory() > 2 * result.images.nbytes:
        with suppress(RuntimeError):  # another worker allocated the space first
            result.images.share_memory_()
    return MicroBatch._make(
        _PickledTensor(field) if isinstance(field, Tensor) and not field.is_shared() else field for field in result
    )


def _receive_batches(results: Iterator[MicroBatch | UserError]) -> Iterator[MicroBatch]:
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    except (OSError, EOFError):
        # A dying worker's sockets close before its SIGCHLD. torch's handler must raise here, not during the cleanup.
        time.sleep(_SIGCHLD_TIMEOUT_SECONDS)
        raise


def _get_free_shared_memory() -> float:
    """Return the free bytes in /dev/shm. Only Linux has that directory, and a total size of 0 means unlimited."""
    if not _SHARED_MEMORY_PATH.is_dir():
        return math.inf
    usage = shutil.disk_usage(_SHARED_MEMORY_PATH)
    return usage.free if usage.total else math.inf
