"""Check every GPU code path, and time the GPU against tuned timm. It needs no data and no download.

Without a GPU it uses small networks on the CPU, which shows only that the code runs.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from fungiclef.runtime import Runtime
from gpu_implementations import Fungiclef, TunedTimm, Winner2022, measure_automatic_micro_batch
from gpu_paths import format_failure, run_checks
from harness import print_header, print_row


class Workload(NamedTuple):
    backbone: str
    image_size: int
    cpu_backbone: str
    baseline: type
    target: str


WORKLOADS = {
    "ConvNeXt-B": Workload("convnext_base", 384, "test_convnext", TunedTimm, "1x tuned timm"),
    "MetaFormer-2": Workload("metaformer_2", 384, "metaformer_nano", Winner2022, "2x the winner's"),
    "DINOv2-B": Workload("vit_base_patch14_dinov2", 336, "test_vit", TunedTimm, "1x tuned timm"),
}
JPEG_WORKLOAD = "ConvNeXt-B"
CPU_IMAGE_SIZE = 64
NUM_ROUNDS = 3

_worker_state = {}


class Worker:
    """A subprocess, so that two implementations compile in parallel and have separate peak memory."""

    def __init__(self, deadline):
        self.deadline = deadline
        self.executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid_future = self.executor.submit(os.getpid)

    def wait_for(self, future):
        return future.result(max(0, self.deadline - time.monotonic()))

    def run_function(self, function, *arguments):
        return self.wait_for(self.executor.submit(function, *arguments))

    def call_method(self, method_name, *arguments):
        return self.run_function(_call_method, method_name, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        if exception_type and not self.pid_future.exception():
            with suppress(ProcessLookupError):
                os.kill(self.pid_future.result(), signal.SIGKILL)
        self.executor.shutdown(cancel_futures=True)


def _create_implementation(implementation_class, *arguments):
    _worker_state["implementation"] = implementation_class(*arguments)


def _call_method(method_name, *arguments):
    return getattr(_worker_state["implementation"], method_name)(*arguments)


def benchmark_workload(name, runtime, use_compile, directory, deadline):
    workload = WORKLOADS[name]
    backbone = workload.backbone if runtime.is_cuda else workload.cpu_backbone
    image_size = workload.image_size if runtime.is_cuda else CPU_IMAGE_SIZE
    title = name if runtime.is_cuda else backbone
    seconds = 1 if runtime.is_cuda else 0.1
    batch_size = select_batch_size(runtime)
    arguments = [backbone, image_size, batch_size, use_compile, directory / name]
    with Worker(deadline) as worker, Worker(deadline) as baseline_worker:
        workers = (worker, baseline_worker)
        startups = [
            worker.executor.submit(_create_implementation, Fungiclef, *arguments),
            baseline_worker.executor.submit(_create_implementation, workload.baseline, *arguments),
        ]
        for future in startups:
            worker.wait_for(future)
        throughputs = {}
        for method_name, label in (("train_step", "training step"), ("forward", "forward pass")):
            rounds = [
                [process.call_method("measure_throughput", method_name, seconds) for process in workers]
                for _ in range(NUM_ROUNDS)
            ]
            throughputs[method_name], baseline_throughput = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(throughput / baseline for throughput, baseline in rounds)
            ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            cells = f"{throughputs[method_name]:.0f}", f"{baseline_throughput:.0f}", ratio, workload.target
            print_row(f"{title}, {label}, images/s", *cells)
        if runtime.is_cuda:
            peaks = [f"{process.call_method('get_peak_gb'):.1f}" for process in workers]
            print_row(f"{title}, peak GPU GB", *peaks, "", "")
        if name == JPEG_WORKLOAD:
            benchmark_jpeg_input(worker, throughputs, batch_size, runtime)


def benchmark_jpeg_input(worker, device_throughputs, batch_size, runtime):
    """Utilization is the throughput from files over the throughput on a batch that is already on the device."""
    step_throughput = device_throughputs["train_step"]
    batch_count = min(4096 // batch_size, max(16, round(8 * step_throughput / batch_size))) if runtime.is_cuda else 4
    limits = {
        "training, first epoch": step_throughput,
        "training, later epochs": step_throughput,
        "inference": device_throughputs["forward"],
    }
    throughputs = worker.call_method("measure_jpeg_throughput", batch_count * batch_size)
    for (label, limit), throughput in zip(limits.items(), throughputs, strict=True):
        title = f"{label}, from JPEGs on up to 4 cores, images/s"
        print_row(title, f"{throughput:.0f}", "", f"{throughput / limit:.0%} utilization", "90%")


def check_code_paths(runtime, directory, deadline):
    """The workloads compile each family of networks, so the compile check is skipped."""
    backbone, image_size, batch_size = ("convnext_base", 384, 1024) if runtime.is_cuda else ("test_convnext", 64, 16)
    with Worker(deadline) as worker:
        results = worker.run_function(run_checks, directory / "paths", ["compile"])
        for name, result in results.items():
            print_row(name, result, "", "", "ok")
        arguments = [backbone, image_size, batch_size, directory / "micro-batch"]
        micro_batch_size, peak_gb = worker.run_function(measure_automatic_micro_batch, *arguments)
    usage = f"{micro_batch_size} images" + (f", {peak_gb:.1f} GB" if peak_gb else "")
    print_row(f"{backbone}, automatic micro-batch size", usage, "", "", "fits in memory")
    assert set(results.values()) == {"ok"}, "see the rows above"


def select_batch_size(runtime):
    """Leave enough GPU memory for both implementations."""
    if not runtime.is_cuda:
        return 8
    memory_gb = torch.cuda.get_device_properties(runtime.device).total_memory / 1e9
    return next((batch_size for batch_size in (64, 32, 16, 8) if memory_gb >= 1.9 * batch_size), 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["paths", *WORKLOADS], default=["paths", *WORKLOADS])
    parser.add_argument("--minutes", type=float, default=10, help="the timeout for the whole benchmark")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: if the GPU supports it")
    args = parser.parse_args()
    runtime = Runtime.initialize()
    deadline = time.monotonic() + 60 * args.minutes - 15
    use_compile = runtime.can_compile if args.compile is None else args.compile
    device = torch.cuda.get_device_name() if runtime.is_cuda else "No GPU, so small networks on the CPU"
    mode = "compiled" if use_compile else "eager"
    print(f"{device}; torch {torch.__version__}; {runtime.dtype}; {mode}; batch size {select_batch_size(runtime)}\n")
    print_header("workload", "fungiclef", "baseline", "ratio (range)", "target")
    has_failed = False
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["FUNGICLEF_CACHE"] = str(directory / "cache")
        for name in args.only:
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError
                if name == "paths":
                    check_code_paths(runtime, directory, deadline)
                else:
                    benchmark_workload(name, runtime, use_compile, directory, deadline)
            except TimeoutError:
                print_row(name, f"timed out: run it alone, with --only {name}", "", "", "")
            except Exception as error:  # one failure must not hide the others
                has_failed = True
                print_row(name, format_failure(error), "", "", "")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
