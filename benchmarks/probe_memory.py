"""Measure the peak memory of fitting a probe at full size. It needs no images and no download.

    python benchmarks/probe_memory.py --photos 100000 --classes 1604

The backbone is in memory with random weights, but synthetic embeddings replace its output. Every feature carries an
independent signal, so the probe selects the maximum number of features.
"""

import argparse
import resource
import time
import zlib
from unittest.mock import patch

import numpy as np

from fungiclef.class_index import Classes
from fungiclef.config.loading import find_config_file, load_config
from fungiclef.config.schema import Config
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.log import configure_logging
from fungiclef.models.model import create_model
from fungiclef.runtime import Runtime
from fungiclef.training import probe_fit
from fungiclef.training.datasets import TrainingSplits
from harness import print_header, print_row

CLASS_MEAN_STD = 0.08
BLOCK_SIZE = 4096


def create_long_tailed_table(image_count, num_classes):
    """Every observation has two images, and every class has at least one observation."""
    observations = np.arange(image_count) // 2
    frequencies = 1 / (np.arange(num_classes) + 20)
    labels = np.random.default_rng(0).choice(num_classes, observations[-1] + 1, p=frequencies / frequencies.sum())
    labels[:num_classes] = np.arange(num_classes)
    image_ids = [f"{index}.jpg" for index in range(image_count)]
    columns = {"observation": observations.astype(str), "label": labels[observations], "group": observations}
    return create_annotation_table(image_ids).assign(path=image_ids, split="train", **columns)


def generate_features(model, table, runtime, views, feature_names, **_):
    labels = table["label"].to_numpy()
    num_features = model.network.backbone.num_features
    features = {}
    for name in feature_names:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        class_means = CLASS_MEAN_STD * rng.standard_normal((len(model.classes), 1, num_features), np.float32)
        features[name] = np.empty((len(table), len(views), num_features), np.float16)
        for start in range(0, len(table), BLOCK_SIZE):
            block_labels = labels[start : start + BLOCK_SIZE]
            noise = rng.standard_normal((len(block_labels), len(views), num_features), np.float32)
            features[name][start : start + BLOCK_SIZE] = class_means[block_labels] + noise
    return table.reset_index(drop=True), features


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", dest="image_count", type=int, default=100_000)
    parser.add_argument("--classes", dest="num_classes", type=int, default=1604)
    parser.add_argument("--config", default="probe_dinov2_base")
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    args = parser.parse_args()
    configure_logging()

    # The number of steps changes the time, but not the memory.
    overrides = ["model.pretrained=false", "probe.projection_max_updates=20", *args.overrides]
    config = load_config(Config, find_config_file(args.config), overrides)
    runtime = Runtime.initialize(config.train.precision)
    table = create_long_tailed_table(args.image_count, args.num_classes)
    classes = Classes(list(range(args.num_classes)), [""] * args.num_classes, np.bincount(table["label"]).tolist())
    model = create_model(config, classes, MetadataEncoder({}))
    splits = TrainingSplits(classes, labeled=table, train=table, validation=table[:0], withheld=table[:0], notes=[])

    start_time = time.perf_counter()
    with patch.object(probe_fit, "extract_features", generate_features):
        scores = probe_fit.fit_probe(model, splits, None, runtime)
    seconds = time.perf_counter() - start_time
    accuracy = (scores.logits.argmax(1) == scores.labels).mean()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print_header("images", "classes", "peak GB", "seconds", "out-of-fold accuracy")
    print_row(f"{args.image_count:,}", f"{args.num_classes:,}", f"{peak_gb:.2f}", f"{seconds:.0f}", f"{accuracy:.3f}")


if __name__ == "__main__":
    main()
