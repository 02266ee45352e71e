import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from tensorboardX.proto.event_pb2 import Event

import fungiclef
from fungiclef.errors import Paused, UserError
from fungiclef.training.metrics_log import MetricsLogger
from fungiclef.training.run_directory import RunDirectory
from support import TINY_OVERRIDES


def read_tensorboard_scalars(directory, tag):
    """Return the value of `tag` by step, from the event files in `directory`."""
    values = {}
    for path in sorted(directory.glob("events.out.tfevents*")):
        records = path.read_bytes()
        while records:
            # A TFRecord is 8 bytes of length, a 4-byte CRC, the data, and another 4-byte CRC.
            (length,) = struct.unpack("<Q", records[:8])
            event = Event.FromString(records[12 : 12 + length])
            for value in event.summary.value:
                if value.tag == tag:
                    values[event.step] = value.simple_value
            records = records[16 + length :]
    return values


def train_with_callback(data_directory, output_directory, events, *overrides):
    overrides = [*TINY_OVERRIDES, *overrides]
    return fungiclef.train(
        "demo_convnext", data=data_directory, out=output_directory, overrides=overrides, callbacks=[events.append]
    )


def test_callbacks_and_tensorboard_get_every_step_and_epoch_across_a_pause(data_directory, tmp_path):
    events = []
    with pytest.raises(Paused):
        train_with_callback(data_directory, tmp_path, events, "runtime.max_minutes=1e-6")
    run = train_with_callback(data_directory, tmp_path, events)
    steps = [event for event in events if event["event"] == "step"]
    epochs = [event for event in events if event["event"] == "epoch"]

    assert [event["step"] for event in steps] == list(range(1, epochs[-1]["step"] + 1))
    assert [event["epoch"] for event in epochs] == [1, 2]
    for epoch in epochs:
        assert np.mean([step["loss"] for step in steps if step["epoch"] == epoch["epoch"]]) == pytest.approx(
            epoch["loss"]
        )
    for name in ("loss", "lr", "grad_norm", "images_per_s"):
        expected = {event["step"]: event[name] for event in steps}
        assert read_tensorboard_scalars(run.step_events_path, f"step/{name}") == pytest.approx(expected)
        assert min(expected.values()) > 0
    for name in ("macro_f1", "val_loss"):
        expected = [epoch[name] for epoch in epochs]
        assert list(read_tensorboard_scalars(tmp_path, name).values()) == pytest.approx(expected)
        assert run.metrics[name].tolist() == pytest.approx(expected, rel=1e-5)

    scores = run.held_out
    is_known = scores.labels >= 0
    log_probabilities = log_softmax(scores.logits, 1)[
        is_known, scores.class_index.encode_labels(scores.labels)[is_known]
    ]
    assert epochs[-1]["val_loss"] == pytest.approx(-log_probabilities.mean(), rel=1e-4)


def test_cross_validation_reports_each_fold_and_then_the_out_of_fold_metrics(data_directory, tmp_path):
    events = []
    train_with_callback(data_directory, tmp_path, events, "data.cv=true", "data.folds=2", "train.epochs=1")
    assert [event.get("fold") for event in events if event["event"] == "epoch"] == [0, 1, None]


def test_gpu_steps_are_delivered_in_batches_with_the_mean_over_ranks(tmp_path):
    def gather_two_ranks(values):
        return [values, (3 * np.array(values)).tolist()]

    runtime = SimpleNamespace(is_cuda=True, is_main_process=True, all_gather_object=gather_two_ranks)
    events = []
    with MetricsLogger(RunDirectory(tmp_path), runtime, [events.append]) as metrics_logger:
        for step in range(1, 26):
            metrics_logger.log_step(step, 1, 0.1, 8, torch.tensor([step, 1.0]))
        assert len(events) == 20
        metrics_logger.flush()
    assert [event["loss"] for event in events] == list(range(2, 52, 2))


def test_callbacks_must_be_a_list(data_directory, tmp_path):
    with pytest.raises(UserError, match="callbacks"):
        fungiclef.train("demo_convnext", data=data_directory, out=tmp_path, callbacks=print)
