"""Validation macro-F1 against training time, for configs/finetune.yaml, full fine-tuning and tuned timm.

    python benchmarks/finetuning.py --data DATA

Each point is a whole run with its own schedule, so every implementation gets its best number of epochs.
On a small table macro-F1 varies by 0.02 between runs, so top-1 is shown too, and --seeds averages several runs.
fungiclef's times include its data check, validation, calibration and saving.
No model uses metadata. All runs share one process, and therefore its imports and allocator settings.
"""

import argparse
import io
import os
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import timm

import fungiclef.training.run  # otherwise the first run would pay for this import
import tuned_timm
from fungiclef.competition.metrics import compute_macro_f1
from fungiclef.data.dataset import Dataset
from fungiclef.runtime import Runtime
from harness import print_header, print_row

# Full fine-tuning trains every block at full resolution, from a warm start. Each tuple is a config and its overrides.
FULL_OVERRIDES = ("train.warm_start=true", "train.head_lr_factor=2", "train.ema=0.999", "augment.min_crop_area=0.25")
FULL_CONVNET = ("convnext_base_384", *FULL_OVERRIDES)
FULL_VIT = ("winner", "train.batch_size=128", "train.lr=5e-5", "train.layer_decay=0.8", *FULL_OVERRIDES)


class Measurement(NamedTuple):
    seconds: float
    macro_f1: float
    top1: float


def train_with_fungiclef(args, settings, epochs, seed):
    config, *overrides = settings
    overrides += [f"model.backbone={args.backbone}", f"data.image_size={args.size}", "model.metadata=false"]
    overrides += [f"train.epochs={epochs}", f"train.seed={seed}"]
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        os.environ["FUNGICLEF_CACHE"] = f"{directory}/cache"  # every run starts from an empty cache
        run = fungiclef.train(config, data=args.data, out=Path(directory, "run"), overrides=overrides)
        return run.metrics[["macro_f1", "top1"]].iloc[-1].tolist()


def train_with_timm(args, epochs, seed):
    dataset = Dataset(args.data)
    train_table = dataset.get_table("train").query("label >= 0")
    validation_table = dataset.get_table("val")
    validation_table = validation_table[validation_table["label"].isin(train_table["label"])]
    hyperparameters = {"epochs": epochs, "lr": args.timm_lr, "batch_size": args.timm_batch, "seed": seed}
    class_ids, logits = tuned_timm.fine_tune(
        args.backbone, args.size, train_table, validation_table, Runtime.initialize(), **hyperparameters
    )
    observation_ids = validation_table["observation"].to_numpy()
    predictions = class_ids[pd.DataFrame(logits).groupby(observation_ids).mean().to_numpy().argmax(1)]
    targets = validation_table["label"].groupby(observation_ids).first().to_numpy()
    return compute_macro_f1(targets, predictions, target_classes_only=True), np.mean(targets == predictions)


def measure_curve(name, train, epoch_counts, args):
    clock = time.process_time if args.cpu_time else time.perf_counter
    measurements = []
    for epochs in epoch_counts:
        start_time = clock()
        macro_f1, top1 = np.mean([train(epochs, seed) for seed in range(args.seeds)], axis=0)
        seconds = (clock() - start_time) / args.seeds
        print_row(name, epochs, f"{seconds:.1f}", f"{macro_f1:.3f}", f"{top1:.3f}")
        measurements.append(Measurement(seconds, macro_f1, top1))
    return measurements


def print_comparison(curve, baseline_name, baseline_curve, metric):
    """Compare the baseline's best run with the shortest run in `curve` that reaches its score. No interpolation."""
    get_score = attrgetter(metric)
    best = max(baseline_curve, key=get_score)
    seconds = min((point.seconds for point in curve if get_score(point) >= get_score(best)), default=None)
    cells = (f"{seconds:.1f}", f"{best.seconds / seconds:.1f}x") if seconds else ("not reached", "")
    print_row(baseline_name, metric, f"{get_score(best):.3f}", f"{best.seconds:.1f}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a directory with a train and a val table")
    parser.add_argument("--backbone", default="convnext_atto.d2_in1k")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--finetune", type=int, nargs="*", default=[1, 2, 4], metavar="EPOCHS")
    parser.add_argument("--full", type=int, nargs="*", default=[3, 6, 12], metavar="EPOCHS")
    parser.add_argument("--timm", type=int, nargs="*", default=[3, 6, 12], metavar="EPOCHS")
    parser.add_argument("--timm-lr", type=float, default=3e-4, help="the default suits the default backbone")
    parser.add_argument("--timm-batch", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=1, help="runs to average for each point")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, on a busy machine without a GPU")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="for finetune.yaml")
    args = parser.parse_args()

    timm.create_model(args.backbone, pretrained=True)  # keeps the download out of the first run
    train_finetune = partial(train_with_fungiclef, args, ("finetune", *args.overrides))
    train_full = partial(train_with_fungiclef, args, FULL_VIT if args.backbone.startswith("vit") else FULL_CONVNET)
    print_header("training", "epochs", "seconds", "validation macro-F1", "top-1")
    curve = measure_curve("finetune.yaml", train_finetune, args.finetune, args)
    baseline_curves = {
        "full fine-tuning": measure_curve("full fine-tuning", train_full, args.full, args),
        "tuned timm": measure_curve("tuned timm", partial(train_with_timm, args), args.timm, args),
    }
    print()
    print_header("baseline", "metric", "its best", "its seconds", "finetune.yaml's seconds to reach it", "ratio")
    for name, baseline_curve in baseline_curves.items():
        if baseline_curve:
            print_comparison(curve, name, baseline_curve, "macro_f1")
            print_comparison(curve, name, baseline_curve, "top1")


if __name__ == "__main__":
    main()
