"""Kernel choices for inference on x86 CPUs, where PyTorch calls oneDNN."""

import timm.layers
import torch
from torch import Tensor, nn

from fungiclef.runtime import Runtime, has_cpu_bf16


class ConvSiLU(nn.Module):
    """A convolution with a fused SiLU, which is applied before the result leaves the registers."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        return torch.ops.mkldnn._convolution_pointwise(
            x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups, "swish", [], ""
        )


def can_fuse_conv_silu(runtime: Runtime) -> bool:
    return not runtime.is_cuda and runtime.dtype == torch.float32 and _is_available("AVX2", "AVX512")


def has_slow_fused_attention(runtime: Runtime) -> bool:
    """Return True for bf16 on AVX-512 without AMX, where fused attention takes twice as long as two matmuls."""
    if runtime.is_cuda or runtime.dtype != torch.bfloat16:
        return False
    return has_cpu_bf16() and _is_available("AVX512") and not torch.cpu.get_capabilities().get("amx_tile")


def disable_fused_attention(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if type(module) is timm.layers.Attention:
            module.fused_attn = False  # type: ignore[misc]


def _is_available(*instruction_sets: str) -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in instruction_sets
