"""Selection of the micro-batch size for gradient accumulation."""

import copy
import math

import torch

from fungiclef.models.model import Model
from fungiclef.runtime import Runtime
from fungiclef.training.losses import BatchCriterion, ClassificationLoss

_MAX_CPU_BATCH_PIXELS = 8 * 384**2
_GPU_MEMORY_FRACTION = 0.8  # the remainder covers fragmentation and cuDNN's workspaces


def get_micro_batch_size(model: Model, runtime: Runtime) -> int:
    """Return `runtime.micro_batch` if it is set, or else a size that fits in memory. Call it on every rank."""
    config = model.config
    if config.runtime.micro_batch:
        return config.runtime.micro_batch
    if runtime.is_cuda:
        max_size = _estimate_max_gpu_batch_size(model, runtime)
    else:
        max_size = _MAX_CPU_BATCH_PIXELS // config.data.image_size**2
    rank_batch_size = math.ceil(config.train.batch_size / runtime.world_size)
    return round_down_to_divisor(max(2, max_size), rank_batch_size)


def round_down_to_divisor(max_size: int, batch_size: int) -> int:
    """Lower `max_size` to a divisor of `batch_size`, for micro-batches of one shape, unless that would halve it."""
    if batch_size <= max_size:
        return max_size
    divisors = (size for size in range(max_size, max_size // 2, -1) if batch_size % size == 0)
    return next(divisors, max_size)


def _estimate_max_gpu_batch_size(model: Model, runtime: Runtime) -> int:
    """Extrapolate linearly from the peak memory at batch sizes 2 and 4."""
    free_bytes = torch.cuda.mem_get_info(runtime.device)[0]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # the autotuner's trials would inflate the peaks
        bytes_at_2 = _measure_peak_bytes(model, 2, runtime)
        bytes_at_4 = _measure_peak_bytes(model, 4, runtime)
    bytes_per_image = max(1, (bytes_at_4 - bytes_at_2) / 2)
    optimizer_bytes = 2 * sum(parameter.nbytes for parameter in model.network.parameters() if parameter.requires_grad)
    max_size = 2 + (_GPU_MEMORY_FRACTION * free_bytes - optimizer_bytes - bytes_at_2) / bytes_per_image
    return int(runtime.all_reduce_min(max_size)[0])


def _measure_peak_bytes(model: Model, batch_size: int, runtime: Runtime) -> int:
    network = copy.deepcopy(model.network)  # the blank images must not update the BatchNorm statistics
    image_size = model.config.data.image_size
    torch.cuda.reset_peak_memory_stats(runtime.device)
    baseline_bytes = torch.cuda.memory_allocated(runtime.device)
    with runtime.device, runtime.autocast():
        labels = torch.zeros(batch_size, dtype=torch.long)
        criterion = BatchCriterion(ClassificationLoss(model.config.train, len(model.classes)), labels)
        images = torch.zeros(batch_size, 3, image_size, image_size, dtype=torch.uint8)
        metadata = torch.zeros(batch_size, sum(model.metadata_encoder.group_dims))
        loss = network(images, metadata, criterion)
    loss.backward()
    return torch.cuda.max_memory_allocated(runtime.device) - baseline_bytes
