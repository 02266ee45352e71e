"""Kill a recipe at random moments, and compare its weights and submission with those of an uninterrupted run."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from fungiclef.data.synthetic import generate_synthetic_dataset
from harness import STAGE_PREFIX, print_header, print_row, run_fungiclef

RECIPE = ["--recipe", "demo", "data.image_size=32", "train.epochs=6", "train.ema=0.9", "runtime.save_minutes=0.005"]
FIRST_STAGE_KILL_COUNT = 4  # the first stage also builds the image cache


def run_and_kill(arguments, cache_directory, signal_number, stage_index, delay_seconds):
    """Signal the recipe `delay_seconds` into a stage. Return the last stage that started, and the exit status."""
    command = [sys.executable, "-m", "fungiclef", *arguments]
    environment = os.environ | {"FUNGICLEF_CACHE": str(cache_directory)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment, **options) as process:
        stages = (line.removeprefix(STAGE_PREFIX).strip() for line in process.stdout if line.startswith(STAGE_PREFIX))
        started_stages = [next(stages) for _ in range(stage_index + 1)]
        time.sleep(delay_seconds)
        os.killpg(process.pid, signal_number)
        started_stages.extend(stages)
    return started_stages[-1], process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kill_count = parser.parse_args().kills
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        generate_synthetic_dataset(root / "data", num_species=8, max_observations=16)
        for path in (root / "data").rglob("*.JPG"):  # large enough that building the cache takes time
            Image.open(path).resize((900, 900)).save(path)
        outputs = [root / "uninterrupted", root / "killed"]
        reference_arguments, arguments = (["run", str(root / "data"), "--out", str(path), *RECIPE] for path in outputs)
        stage_count = run_fungiclef(*reference_arguments, FUNGICLEF_CACHE=root / "cache").stdout.count(STAGE_PREFIX)

        print_header("kill", "signal", "stage", "exit status")
        for index in range(kill_count):
            signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM])
            progress = max(0, index - FIRST_STAGE_KILL_COUNT) / max(1, kill_count - FIRST_STAGE_KILL_COUNT)
            stage_index = int(progress * (stage_count - 3))
            outcome = run_and_kill(arguments, root / "killed-cache", signal_number, stage_index, rng.uniform(0.05, 1.2))
            print_row(index + 1, signal_number.name, *outcome)
        run_fungiclef(*arguments, FUNGICLEF_CACHE=root / "killed-cache")

        expected, actual = (load_file(path / "model.safetensors") for path in outputs)
        np.testing.assert_equal(actual, expected)
        expected, actual = ((path / "submission.csv").read_bytes() for path in outputs)
        assert actual == expected, "the submissions differ"
    print("\nThe weights and the submission are identical.")


if __name__ == "__main__":
    main()
