"""Time fungiclef against a plain baseline. The two alternate, each in a separate process."""

import argparse
import statistics
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from harness import BENCHMARK_DIRECTORY, generate_input, print_header, print_row, run_fungiclef, run_python

CASES = ("loading", "forward", "step", "training", "infer", "views", "ensemble", "table")

run_baseline = partial(run_python, BENCHMARK_DIRECTORY / "speed_baseline.py")
run_component = partial(run_python, BENCHMARK_DIRECTORY / "speed_fungiclef.py")


class Measurement(NamedTuple):
    value: float
    unit: str
    peak_gb: float

    @classmethod
    def from_throughput(cls, result):
        return cls(result.parse_json()["throughput"], "images/s", result.peak_gb)

    @classmethod
    def from_wall_time(cls, *results):
        return cls(sum(result.seconds for result in results), "s", max(result.peak_gb for result in results))


class Comparison(NamedTuple):
    title: str
    baseline: Measurement
    fungiclef: Measurement
    note: str = ""

    @classmethod
    def from_throughput(cls, title, baseline_result, result):
        reported = result.parse_json()
        note = ""
        if "efficiency" in reported:
            note = f"{reported['efficiency']:.0%} of {reported['peak_flops'] / 1e9:.0f} GFLOP/s"
        return cls(title, Measurement.from_throughput(baseline_result), Measurement.from_throughput(result), note)

    @classmethod
    def from_wall_time(cls, title, baseline_result, *results):
        return cls(title, Measurement.from_wall_time(baseline_result), Measurement.from_wall_time(*results))

    @property
    def speedup(self):
        ratio = self.fungiclef.value / self.baseline.value
        return 1 / ratio if self.baseline.unit == "s" else ratio


class Benchmark:
    """Each `compare_CASE` method yields one or more `Comparison`s."""

    def __init__(self, args, work_directory):
        self.args = args
        self.work_directory = work_directory
        self.get_input = cache(self._generate_input)

    def compare_loading(self):
        data = self.get_camera_dataset(52)
        cache_directory = self.create_directory()
        baseline = run_baseline("time_loading", data)
        for title, epochs in (("first epoch", 1), ("later epochs", 20)):
            result = run_component("time_loading", data, epochs, FUNGICLEF_CACHE=cache_directory)
            yield Comparison.from_throughput(f"training input, {title}", baseline, result)

    def compare_forward(self):
        baseline = run_baseline("time_metaformer", "forward")
        result = run_component("time_forward", self.get_camera_dataset(), self.args.precision)
        yield Comparison.from_throughput("MetaFormer-0 forward", baseline, result)

    def compare_step(self):
        baseline = run_baseline("time_metaformer", "step")
        arguments = [self.get_camera_dataset(), self.args.precision, "metaformer_0_384", self.args.batch, 6]
        result = run_component("time_training", *arguments)
        yield Comparison.from_throughput("MetaFormer-0 training step", baseline, result)

    def compare_training(self):
        data = self.get_camera_dataset()
        batch_size = self.args.batch
        step_count = self.args.count // batch_size // 4
        baseline = run_baseline("time_training", data, 384, batch_size, step_count)
        run_component("time_loading", data, 1)  # fills the image cache
        result = run_component("time_training", data, self.args.precision, "convnext_tiny_384", batch_size, step_count)
        yield Comparison.from_throughput("ConvNeXt-T training from JPEGs, later epochs", baseline, result)

    def compare_infer(self):
        run = self.work_directory / "run"
        overrides = ["model.pretrained=false", "train.epochs=1", "train.freeze=1", "data.train_on_val=true"]
        data = self.get_camera_dataset(8)
        run_fungiclef("train", "--config", "convnext_tiny_384", "--data", data, "--out", run, *overrides)
        yield self._compare_inference("infer.py, center crop", run, self.get_camera_dataset(), 384, 1, "centre")

    def compare_views(self):
        data = self.get_input("test-subset", self.args.data, 4)
        yield self._compare_inference("infer.py, default views against ten-crop", self.args.run, data, 128, 10, "auto")

    def compare_ensemble(self):
        scores_paths = sorted(self.get_input("scores", 3, 118_676).glob("*.npz"))
        ensemble_path = self.work_directory / "ensemble.npz"
        for paths in (scores_paths, scores_paths * 4):
            ensemble_path.unlink(missing_ok=True)
            yield Comparison.from_wall_time(
                f"ensemble.py + postprocess.py against reading, {len(paths)} files",
                run_python("-c", "import sys, numpy\nfor path in sys.argv[1:]: dict(numpy.load(path))", *paths),
                run_fungiclef("ensemble", *paths, "--out", ensemble_path),
                run_fungiclef("postprocess", ensemble_path, "--out", self.create_directory() / "submission.csv"),
            )

    def compare_table(self):
        for row_count in (296_000, 2_960_000):
            data = self.get_input("table", row_count)
            yield Comparison.from_wall_time(
                f"reading and checking {row_count:,} rows against read_csv",
                run_python("-c", "import sys, pandas; pandas.read_csv(sys.argv[1])", next(data.glob("*.csv"))),
                run_component("check_table", data),
            )

    def get_camera_dataset(self, image_count=None):
        return self.get_input("camera", image_count or self.args.count, self.args.images)

    def create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def _compare_inference(self, title, run, data, image_size, crop_count, tta):
        directory = self.create_directory()
        checkpoint_path = run / "model.safetensors"
        baseline = run_baseline("write_submission", data, checkpoint_path, image_size, crop_count, directory / "a.csv")
        arguments = ["--ckpt", run, "--data", data, "--out", directory / "b.csv", "--precision", self.args.precision]
        result = run_fungiclef("infer", *arguments, "--tta", tta, FUNGICLEF_CACHE=directory)
        return Comparison.from_wall_time(title, baseline, result)

    def _generate_input(self, kind, *arguments):
        return generate_input(kind, self.create_directory() / kind, *arguments)


def print_comparison(repeats):
    """Print the medians over the repeats of one comparison."""
    titles, baseline_measurements, measurements, notes = zip(*repeats, strict=True)
    speedups = [comparison.speedup for comparison in repeats]
    medians = []
    peaks = []
    for implementation_measurements in (baseline_measurements, measurements):
        values, units, peak_gb = zip(*implementation_measurements, strict=True)
        medians.append(f"{statistics.median(values):.4g} {units[0]}")
        peaks.append(f"{max(peak_gb):.1f}")
    speedup = f"{statistics.median(speedups):.2f}x ({min(speedups):.2f} to {max(speedups):.2f})"
    print_row(titles[0], *medians, speedup, " / ".join(peaks), notes[len(notes) // 2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a directory of camera JPEGs")
    parser.add_argument("--data", type=Path, help="a data set in the 2022 layout, for the case `views`")
    parser.add_argument("--run", type=Path, help="a run of convnext_tiny_quick, for the case `views`")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="fungiclef's precision")
    parser.add_argument("--count", type=int, default=130, help="the number of images; use 10,000 on a GPU")
    parser.add_argument("--batch", type=int, default=8, help="the training batch size; use 64 on a GPU")
    args = parser.parse_args()
    cases = [case for case in args.only if case != "views" or (args.data and args.run)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = Benchmark(args, Path(temporary_directory))
        print_header("workload", "baseline", "fungiclef", "speedup (range)", "peak GB: baseline / fungiclef", "note")
        for case in cases:
            rounds = [list(getattr(benchmark, f"compare_{case}")()) for _ in range(args.repeats)]
            for repeats in zip(*rounds, strict=True):
                print_comparison(repeats)


if __name__ == "__main__":
    main()
