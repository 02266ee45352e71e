import multiprocessing
import os
import resource
import signal
from itertools import islice
from unittest.mock import Mock

import pytest
import torch

from fungiclef.errors import UserError
from fungiclef.training import dataloader
from fungiclef.training.batches import BatchDataset
from fungiclef.training.trainer import Trainer
from support import CPU_RUNTIME, linux_only, train_run


@pytest.fixture
def load_batches(create_trainer):
    def load(num_workers, count=3):
        overrides = (f"runtime.workers={num_workers}", "augment.randaugment_ops=2", "augment.mixup=1")
        with dataloader.open_dataloader(create_trainer(*overrides).dataset, 0, 16, CPU_RUNTIME) as batches:
            return [
                (batch.images, batch.metadata, batch.labels, batch.mixup_lambda) for batch in islice(batches, count)
            ]

    return load


def test_process_workers_give_identical_batches_with_and_without_shared_memory(load_batches, monkeypatch):
    expected = load_batches(num_workers=0)
    torch.testing.assert_close(load_batches(num_workers=2), expected, atol=0, rtol=0)
    # With this file size limit, a worker cannot allocate shared memory.
    monkeypatch.setattr(dataloader, "_initialize_worker", lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)))
    torch.testing.assert_close(load_batches(num_workers=2), expected, atol=0, rtol=0)


def test_thread_workers_give_identical_batches(load_batches, monkeypatch):
    monkeypatch.setattr(dataloader, "_CAN_FORK", False)
    expected = load_batches(num_workers=0, count=None)
    torch.testing.assert_close(load_batches(num_workers=3, count=None), expected, atol=0, rtol=0)


def test_training_error_shuts_down_workers(data_directory, tmp_path, monkeypatch):
    initial_children = multiprocessing.active_children()
    monkeypatch.setattr(Trainer, "train_step", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError) as exception_info:
        train_run(data_directory, tmp_path, "runtime.workers=2")
    assert exception_info.traceback  # it references the loader, so garbage collection cannot have stopped the workers
    assert multiprocessing.active_children() == initial_children


def test_user_error_in_worker_keeps_its_message(load_batches, monkeypatch):
    monkeypatch.setattr(BatchDataset, "__getitem__", Mock(side_effect=UserError("message")))
    with pytest.raises(UserError, match=r"^message$"):
        load_batches(num_workers=1)


@linux_only
@pytest.mark.parametrize(
    ("exit_code", "expected"),
    [(-signal.SIGKILL, r"SIGKILL.*runtime\.workers"), (-signal.SIGUSR1, rf"signal {signal.SIGUSR1}"), (3, "status 3")],
)
def test_dead_worker_error_reports_exit_code(exit_code, expected, load_batches, monkeypatch):
    load_batch = BatchDataset.__getitem__

    def exit_at_third_batch(dataset, spec):
        if spec.step == 2 and exit_code > 0:
            os._exit(exit_code)
        if spec.step == 2:
            os.kill(os.getpid(), -exit_code)
        return load_batch(dataset, spec)

    monkeypatch.setattr(BatchDataset, "__getitem__", exit_at_third_batch)
    with pytest.raises(UserError, match=expected) as exception_info:
        load_batches(num_workers=1)
    assert ("memory" in str(exception_info.value)) == (exit_code == -signal.SIGKILL)


@linux_only
def test_workers_survive_stop_signals_during_startup(load_batches, monkeypatch):
    def send_stop_signals(_seed):
        if multiprocessing.parent_process() is not None:
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("random.seed", send_stop_signals)  # torch calls it before `worker_init_fn`
    assert len(load_batches(num_workers=2)) == 3
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
