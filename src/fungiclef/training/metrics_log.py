"""The metrics of steps and epochs, for TensorBoard and for users' callbacks."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fungiclef.class_index import UNKNOWN
from fungiclef.evaluation.evaluate import compute_validation_metrics
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores
from fungiclef.training.run_directory import RunDirectory

_GPU_FLUSH_INTERVAL = 20  # steps; reading a device tensor waits for the GPU

type Callback = Callable[[dict[str, Any]], object]
"""Receives the metrics of one step or epoch. The key `event` is "step" or "epoch"."""


class MetricsLogger:
    """Pass metrics to the run directory's TensorBoard log and to callbacks. Every rank must make the same calls.

    Args:
        run_directory: Receives metrics.csv and the event files.
        runtime: Only its main process writes files and calls `callbacks`.
        callbacks: Called with each step's and each epoch's metrics.
        fold: The index of the fold in a cross-validated run, which `callbacks` receive as `fold`.
    """

    def __init__(
        self, run_directory: RunDirectory, runtime: Runtime, callbacks: Sequence[Callback] = (), fold: int | None = None
    ) -> None:
        self._run_directory = run_directory
        self._runtime = runtime
        self._callbacks = callbacks
        self._common_fields = {} if fold is None else {"fold": fold}
        self._pending_fields: list[dict[str, Any]] = []
        self._pending_tensors: list[Tensor] = []
        self._pending_image_count = 0
        self._event_writer: Any = None
        self.reset_timer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._event_writer is not None:
            self._event_writer.close()

    def reset_timer(self) -> None:
        """Exclude the time since the last flush, such as a validation's, from the throughput."""
        self._start_time = time.monotonic()

    def log_step(self, step: int, epoch: int, lr: float, image_count: int, loss_and_grad_norm: Tensor) -> None:
        """Record optimizer step `step`, counted from 1. `loss_and_grad_norm` has shape (2,), on the device."""
        self._pending_fields.append({"step": step, "epoch": epoch, "lr": lr})
        self._pending_tensors.append(loss_and_grad_norm)
        self._pending_image_count += image_count
        if not self._runtime.is_cuda or step % _GPU_FLUSH_INTERVAL == 0:
            self.flush()

    def flush(self) -> None:
        """Deliver the recorded steps. They share one throughput, because a GPU runs them asynchronously."""
        if not self._pending_fields:
            return
        rank_values = self._runtime.all_gather_object(torch.stack(self._pending_tensors).tolist())
        throughput = self._pending_image_count / (time.monotonic() - self._start_time)
        rows = [
            fields | {"loss": loss, "grad_norm": grad_norm, "images_per_s": throughput}
            for fields, (loss, grad_norm) in zip(self._pending_fields, np.mean(rank_values, 0).tolist(), strict=True)
        ]
        self._pending_fields = []
        self._pending_tensors = []
        self._pending_image_count = 0
        if self._runtime.is_main_process:
            self._write_step_events(rows)
            for row in rows:
                self._run_callbacks("step", row)
        self.reset_timer()

    def log_epoch(self, history: list[dict[str, float]], step: int = 0) -> None:
        """Write `history`, the rows of metrics.csv, and pass its last row to the callbacks."""
        if self._runtime.is_main_process:
            self._run_directory.write_metrics(history)
            self._run_callbacks("epoch", {"step": step} | history[-1])
        self.reset_timer()

    def _run_callbacks(self, event: str, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            callback({"event": event, **self._common_fields, **metrics})

    def _write_step_events(self, rows: list[dict[str, Any]]) -> None:
        # Unlike SummaryWriter, EventsWriter starts no thread, which would be unsafe to fork loader workers from.
        from tensorboardX.event_file_writer import EventsWriter  # slow to import
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.summary import scalar

        if self._event_writer is None:
            directory = self._run_directory.step_events_path
            directory.mkdir(exist_ok=True)
            self._event_writer = EventsWriter(str(directory / "events"), f".{rows[0]['step']}")
            # TensorBoard then discards the later steps of a killed process, which the resumed run repeats.
            restart = SessionLog(status=SessionLog.START)
            self._event_writer.write_event(Event(wall_time=time.time(), step=rows[0]["step"], session_log=restart))
        for row in rows:
            for name in ("loss", "lr", "grad_norm", "images_per_s"):
                summary = scalar(f"step/{name}", row[name])
                self._event_writer.write_event(Event(wall_time=time.time(), step=row["step"], summary=summary))
        self._event_writer.flush()


def compute_epoch_metrics(validation_scores: Scores | None) -> dict[str, float]:
    """Return the closed-set validation metrics and `val_loss`, or {} if no validation image has a trained class."""
    metrics = {} if validation_scores is None else compute_validation_metrics(validation_scores)
    if validation_scores is None or not metrics:
        return {}
    return metrics | {"val_loss": _compute_validation_loss(validation_scores)}


def _compute_validation_loss(scores: Scores) -> float:
    """Return the mean cross-entropy per image of a trained class. It is comparable across training losses."""
    assert scores.labels is not None and scores.class_counts is not None
    targets = scores.class_index.encode_labels(scores.labels)
    targets = np.where(scores.class_counts[targets] > 0, targets, UNKNOWN)
    logits = torch.from_numpy(scores.logits).float()
    return F.cross_entropy(logits, torch.from_numpy(targets).long(), ignore_index=UNKNOWN).item()
