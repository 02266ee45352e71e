"""Rewrites a network into an inference-only copy that computes the same outputs faster."""

import copy
import logging
from collections.abc import Callable
from itertools import pairwise

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fungiclef.inference import onednn
from fungiclef.models.classifier import Classifier
from fungiclef.models.metaformer import MBConvBlock, MetaFormer
from fungiclef.runtime import Runtime

logger = logging.getLogger(__name__)

_MIN_IMAGES_TO_COMPILE = 50_000  # per rank


class ClassTokenBlock(nn.Module):
    """A ViT's last block, which skips the MLP for the patch tokens because their output is unused."""

    def __init__(self, block: Block, num_prefix_tokens: int) -> None:
        super().__init__()
        self.block = block
        self.num_prefix_tokens = num_prefix_tokens

    def forward(self, x: Tensor) -> Tensor:
        block = self.block
        x = x + block.ls1(block.attn(block.norm1(x)))
        x = x[:, : self.num_prefix_tokens]
        return x + block.ls2(block.mlp(block.norm2(x)))


class CompiledForward:
    """Runs full batches through `torch.compile`, and shorter ones eagerly, because each shape would recompile."""

    def __init__(self, forward: Callable[[Tensor, Tensor], Tensor], batch_size: int) -> None:
        self.eager = forward
        self.compiled = torch.compile(forward, dynamic=False)
        self.batch_size = batch_size
        self.failed = False

    def __call__(self, images: Tensor, metadata: Tensor) -> Tensor:
        if len(images) == self.batch_size and not self.failed:
            try:
                return self.compiled(images, metadata)
            except Exception as error:  # The compiler's stages have no common exception type.
                self.failed = True
                reason = str(error).strip().partition("\n")[0]
                logger.warning("torch.compile failed, so inference runs eagerly (%s: %s)", type(error).__name__, reason)
        return self.eager(images, metadata)


def should_compile(image_count: int, runtime: Runtime) -> bool:
    """Return True if compilation is amortized over `image_count` images.

    No timing is involved, so that the same command always gives the same scores.
    """
    return runtime.can_compile and image_count / runtime.world_size >= _MIN_IMAGES_TO_COMPILE


@torch.no_grad()
def optimize_for_inference(network: Classifier, runtime: Runtime, compiled_batch_size: int | None = None) -> Classifier:
    """Return an optimized copy of `network` on `runtime.device`. The copy cannot be trained.

    Args:
        network: The original, which is not modified.
        runtime: The device and the dtype.
        compiled_batch_size: If given, the backbone is compiled for batches of this size.
    """
    # The copy aliases the original's weights. Each step below creates new tensors and modifies none in place.
    memo: dict[int, object] = {
        id(parameter): nn.Parameter(parameter.detach(), requires_grad=False) for parameter in network.parameters()
    }
    optimized = copy.deepcopy(network, memo).eval().to(runtime.device)
    backbone = optimized.backbone

    for module in list(backbone.modules()):
        if isinstance(module, nn.Sequential):
            _fuse_batch_norms(module)
    for module in list(backbone.modules()):
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(dtype=runtime.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif isinstance(module, MetaFormer):
            module.cache_attention_bias(runtime.dtype)
        elif isinstance(module, MBConvBlock):
            module.expand = _create_conv_silu(module.expand.get_submodule("conv"), runtime)
            module.depthwise = _create_conv_silu(module.depthwise.get_submodule("conv"), runtime)
    if _is_class_token_vit(backbone.network):
        vit = backbone.network
        vit.blocks[-1] = ClassTokenBlock(vit.blocks[-1], vit.num_prefix_tokens)

    if compiled_batch_size:
        backbone.forward = CompiledForward(backbone.forward, compiled_batch_size)
    elif onednn.has_slow_fused_attention(runtime):
        onednn.disable_fused_attention(backbone)
    return optimized


def _fuse_batch_norms(layers: nn.Sequential) -> None:
    for (conv_name, conv), (norm_name, norm) in pairwise(list(layers.named_children())):
        if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
            setattr(layers, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(layers, norm_name, nn.Identity())


def _create_conv_silu(conv: nn.Module, runtime: Runtime) -> nn.Sequential:
    assert isinstance(conv, nn.Conv2d)
    if onednn.can_fuse_conv_silu(runtime):
        return nn.Sequential(onednn.ConvSiLU(conv))
    return nn.Sequential(conv, nn.SiLU(inplace=True))


def _is_class_token_vit(network: nn.Module) -> bool:
    is_standard_vit = type(network) is VisionTransformer and type(network.blocks[-1]) is Block
    return is_standard_vit and network.global_pool == "token"
