"""Estimate a run's duration from the model's FLOPs and the device's measured matmul throughput."""

import time
from functools import cache
from itertools import cycle

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fungiclef.config.schema import Config
from fungiclef.inference.views import create_views
from fungiclef.models.methods import METHODS
from fungiclef.runtime import Runtime
from fungiclef.training.initialization import build_empty_backbone
from fungiclef.training.probe_fit import get_training_views

# Model FLOPs utilization in (inference, training), relative to a large matmul. Measured on CPU, assumed on GPU.
_CPU_UTILIZATION = {torch.float32: (0.88, 0.7), torch.bfloat16: (0.75, 0.25)}
_GPU_UTILIZATION = (0.35, 0.35)
_OVERHEAD_MINUTES = 0.2
_MIN_BENCHMARK_SECONDS = 1
_MIN_BENCHMARK_TRIALS = 4


def estimate_minutes(
    config: Config, labeled_image_count: int, test_image_count: int, runtime: Runtime, device_count: int
) -> float:
    """Return the approximate duration of training a model and scoring the test images."""
    flops_per_view = count_forward_flops(config) * METHODS[config.model.method].views_per_photo
    seconds_per_view = flops_per_view / measure_matmul_flops(runtime) / device_count
    utilization = _GPU_UTILIZATION if runtime.is_cuda else _CPU_UTILIZATION[runtime.dtype]
    inference_utilization, training_utilization = utilization

    # The work is counted in forward passes of one view at full utilization.
    test_views = create_views(config.infer.tta, config.data.image_size, config.infer.scale)
    forward_count = test_image_count * len(test_views) / inference_utilization
    if config.probe.heads:
        training_views = get_training_views(config, labeled_image_count)
        forward_count += labeled_image_count * len(training_views) / inference_utilization
    else:
        step_cost = 3 - 2 * config.train.freeze  # the backward pass costs two forward passes of the trainable layers
        forward_count += labeled_image_count * config.train.epochs * step_cost / training_utilization
        forward_count *= config.data.folds if config.data.cv else 1
    return _OVERHEAD_MINUTES + forward_count * seconds_per_view / 60


@cache
def measure_matmul_flops(runtime: Runtime) -> float:
    """Return the device's FLOP/s in a square matmul or in the equivalent 1x1 convolution, whichever is faster."""
    size = 8192 if runtime.is_cuda else 1024
    matrix = torch.randn(size, size, device=runtime.device, dtype=runtime.dtype)
    feature_map = matrix.view(1, size, 1, size).permute(0, 3, 1, 2)
    kernels = cycle([lambda: matrix @ matrix, lambda: F.conv2d(feature_map, matrix[..., None, None])])
    durations: list[float] = []
    # The minimum of many short trials is insensitive to other load on the machine.
    while sum(durations) < _MIN_BENCHMARK_SECONDS or len(durations) < _MIN_BENCHMARK_TRIALS:
        kernel = next(kernels)
        start_time = time.perf_counter()
        kernel()
        if runtime.is_cuda:
            torch.cuda.synchronize(runtime.device)
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def count_forward_flops(config: Config) -> float:
    """Return the FLOPs of the backbone's forward pass on one image."""
    backbone = build_empty_backbone(config).to("meta").eval()
    images = torch.empty(1, 3, config.data.image_size, config.data.image_size, device="meta")
    metadata = torch.empty(1, 0, device="meta")
    with FlopCounterMode(display=False) as counter:
        backbone(images, metadata)
    return counter.get_total_flops()
