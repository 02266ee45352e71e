"""Run a recipe on synthetic camera-sized JPEGs, and report each stage's GPU utilization.

The backbones get random weights, so nothing is downloaded and the score is meaningless.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from harness import STAGE_PREFIX, print_header, print_row

IMAGE_WIDTH, IMAGE_HEIGHT = 1600, 1200
IMAGES_PER_OBSERVATION = 2
CLASS_COUNT = 100


def write_dataset(directory, train_count, test_count):
    """Write a long-tailed data set in the 2022 layout. A class is a color pattern under a shared texture."""
    rng = np.random.default_rng(0)
    indices = np.arange(train_count + test_count)
    observations = indices // IMAGES_PER_OBSERVATION
    frequencies = 1 / (np.arange(CLASS_COUNT) + 5)
    labels = rng.choice(CLASS_COUNT, observations.max() + 1, p=frequencies / frequencies.sum())[observations]
    patterns = rng.uniform(0, 255, (CLASS_COUNT, 3, 4, 3))[labels] + rng.normal(0, 40, (len(indices), 3, 4, 3))
    octaves = [rng.integers(256, size=(3 * cells, 4 * cells, 3), dtype=np.uint8) for cells in (8, 32, 128, 400)]
    resized_octaves = [cv2.resize(octave, (IMAGE_WIDTH, IMAGE_HEIGHT)) for octave in octaves]
    texture = np.average(resized_octaves, 0, weights=[3, 2, 1, 0.5]).astype(np.uint8)
    is_test = indices >= train_count

    def write_image(index):
        pattern = cv2.resize(patterns[index].clip(0, 255).astype(np.uint8), (IMAGE_WIDTH, IMAGE_HEIGHT))
        path = directory / ("DF21" if is_test[index] else "DF20") / f"{index}.JPG"
        cv2.imwrite(str(path), cv2.addWeighted(pattern, 0.4, texture, 0.6, 0), [cv2.IMWRITE_JPEG_QUALITY, 90])

    for name in ("DF20", "DF21"):
        (directory / name).mkdir(parents=True)
    with ThreadPoolExecutor() as executor:
        list(executor.map(write_image, indices))
    table = pd.DataFrame({"gbifID": observations, "image_path": [f"{index}.JPG" for index in indices]})
    table["month"] = 1 + observations % 12
    table[is_test].to_csv(directory / "FungiCLEF2022_test_metadata.csv", index=False)
    table.assign(class_id=labels)[~is_test].to_csv(directory / "DF20-train_metadata.csv", index=False)


def run_with_monitor(command):
    """Run `command`. Return its stages as (name, start time) and the GPU samples as (time, percent, MiB)."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
    samples, stages = [], [("start-up, data check and plan", time.monotonic())]

    def collect_samples(stream):
        for line in stream:
            samples.append((time.monotonic(), *map(int, line.split(","))))

    with subprocess.Popen([*query, "--loop-ms=200"], stdout=subprocess.PIPE, text=True) as monitor:
        threading.Thread(target=collect_samples, args=(monitor.stdout,), daemon=True).start()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as recipe:
            for line in recipe.stdout:
                print(f"{time.monotonic() - stages[0][1]:6.1f} s  {line}", end="", file=sys.stderr)
                if line.startswith(STAGE_PREFIX):
                    stages.append((line.removeprefix(STAGE_PREFIX).strip(), time.monotonic()))
        monitor.terminate()
    return stages, samples, recipe.returncode


def print_report(stages, samples):
    print_header("stage", "seconds", "mean GPU utilization", "peak GPU GB")
    end_times = [start_time for _, start_time in stages[1:]] + [time.monotonic()]
    for (name, start_time), end_time in zip(stages, end_times, strict=True):
        stage_samples = [sample for sample in samples if start_time <= sample[0] < end_time] or [(0, 0, 0)]
        _, utilization, memory = zip(*stage_samples, strict=True)
        peak_gb = max(memory) * 2**20 / 1e9
        print_row(name, f"{end_time - start_time:.0f}", f"{statistics.mean(utilization):.0f}%", f"{peak_gb:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="best")
    parser.add_argument("--train-images", type=int, default=4000)
    parser.add_argument("--test-images", type=int, default=2000)
    parser.add_argument("--cores", type=int, default=4, help="the recipe's CPU cores; Kaggle has 4")
    parser.add_argument("overrides", nargs="*", help="passed to `fungiclef run`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        write_dataset(root / "data", args.train_images, args.test_images)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
        os.environ["FUNGICLEF_CACHE"] = str(root / "cache")
        command = [sys.executable, "-m", "fungiclef", "run", root / "data", "--recipe", args.recipe]
        command += ["--out", root / "output", "model.pretrained=false", *args.overrides]
        stages, samples, exit_status = run_with_monitor(command)
        print_report(stages, samples)
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
