"""MetaFormer, also called MetaFG: two MBConv stages, then two attention stages over patch and metadata tokens.

Paper: "MetaFormer: A Unified Meta Framework for Fine-Grained Recognition" (Diao et al., 2022).

Submodule names are state-dict keys in users' checkpoints. `weights.py` maps the authors' names to them.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

NUM_HEADS = 8


class MetaFormerConfig(NamedTuple):
    stem_dim: int
    dims: tuple[int, int, int, int]
    depths: tuple[int, int, int, int]


METAFORMER_CONFIGS = {
    "metaformer_0": MetaFormerConfig(stem_dim=64, dims=(96, 192, 384, 768), depths=(2, 3, 5, 2)),
    "metaformer_1": MetaFormerConfig(stem_dim=64, dims=(96, 192, 384, 768), depths=(2, 6, 14, 2)),
    "metaformer_2": MetaFormerConfig(stem_dim=128, dims=(128, 256, 512, 1024), depths=(2, 6, 14, 2)),
    # Not in the paper, so it has no pretrained weights. It is small enough to train on 2 CPU cores.
    "metaformer_nano": MetaFormerConfig(stem_dim=16, dims=(16, 32, 64, 128), depths=(1, 1, 2, 1)),
}


def create_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1, eps: float = 0.01
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(out_channels, eps=eps)))


class Stem(nn.Module):
    """Three 3x3 convolutions and max pooling, with a total stride of 4."""

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        hidden_channels = 3 * out_channels // 4
        self.layers = nn.ModuleList(
            [
                create_conv_norm(3, hidden_channels, 3, stride=2, eps=1e-5),
                create_conv_norm(hidden_channels, out_channels, 3, eps=1e-5),
                create_conv_norm(out_channels, out_channels, 3, eps=1e-5),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self._forward_layer(self.layers[0], x).relu_()
        x = self._forward_layer(self.layers[1], x).relu_()
        x = self._forward_layer(self.layers[2], x).contiguous(memory_format=torch.channels_last)
        # ReLU commutes with max pooling, and is cheaper on the pooled map.
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1).relu()

    @staticmethod
    def _forward_layer(layer: Any, x: Tensor) -> Tensor:
        conv = layer.conv
        needs_weight_grad = torch.is_grad_enabled() and conv.weight.requires_grad
        if x.is_cpu and needs_weight_grad and not torch.is_autocast_enabled("cpu"):
            # In fp32 on a CPU, the stem's weight gradients take four times as long in the channels-last layout.
            x = F.conv2d(x.contiguous(), conv.weight.contiguous(), conv.bias, conv.stride, conv.padding)
            return layer.norm(x)
        return layer(x)


class MBConvBlock(nn.Module):
    """Inverted residual block with an expansion ratio of 4 and a squeeze-and-excitation `gate`."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, drop_path_rate: float) -> None:
        super().__init__()
        hidden_channels = 4 * in_channels
        squeeze_channels = in_channels // 4
        self.expand = create_conv_norm(in_channels, hidden_channels, 1)
        self.expand.append(nn.SiLU())
        self.depthwise = create_conv_norm(hidden_channels, hidden_channels, 3, stride, groups=hidden_channels)
        self.depthwise.append(nn.SiLU())
        self.gate = nn.Sequential(
            OrderedDict(
                fc1=nn.Conv2d(hidden_channels, squeeze_channels, 1),
                act=nn.SiLU(),
                fc2=nn.Conv2d(squeeze_channels, hidden_channels, 1),
                gate=nn.Sigmoid(),
            )
        )
        self.project: Any = create_conv_norm(hidden_channels, out_channels, 1)
        has_shortcut = stride == 1 and in_channels == out_channels
        self.drop_path = DropPath(drop_path_rate) if has_shortcut else None

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        x = self.depthwise(self.expand(x))
        x = self._gate_and_project(x)
        return x if self.drop_path is None else shortcut + self.drop_path(x)

    def _gate_and_project(self, x: Tensor) -> Tensor:
        """Compute `project(x * gate(x))` by scaling the projection's weights, which are far smaller than `x`."""
        tokens = x.permute(0, 2, 3, 1).flatten(1, 2)  # (batch_size, height * width, hidden_channels)
        gates = self.gate(tokens.mean(1)[..., None, None])  # (batch_size, hidden_channels, 1, 1)
        conv = self.project.conv
        gated_weights = gates.flatten(2) * conv.weight.flatten(1).T  # (batch_size, hidden_channels, out_channels)
        projected = tokens @ gated_weights
        if conv.bias is not None:  # only after BatchNorm folding
            projected += conv.bias
        return self.project.norm(projected.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2))


def create_conv_stage(
    in_channels: int, out_channels: int, stride: int, drop_path_rates: Sequence[float]
) -> nn.ModuleList:
    """Create one block per drop path rate. Only the first block changes the channel count and the resolution."""
    blocks = nn.ModuleList([MBConvBlock(in_channels, out_channels, stride, drop_path_rates[0])])
    blocks.extend(MBConvBlock(out_channels, out_channels, 1, rate) for rate in drop_path_rates[1:])
    return blocks


class MetadataEmbedder(nn.Module):
    """Embeds one metadata group as a token: an input layer, then a residual MLP with the layers `first`, `second`."""

    def __init__(self, in_features: int, dim: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(in_features, dim), nn.ReLU(), nn.LayerNorm(dim))
        self.first = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.LayerNorm(dim))
        self.second = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.LayerNorm(dim))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        return x + self.second(self.first(x))

    def zero_input_weights(self) -> None:
        """Make the token constant, until training finds a use for the input."""
        nn.init.zeros_(self.embed.get_parameter("0.weight"))


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Compute scaled dot-product attention with the fastest kernel that supports the device and the shapes.

    Args:
        query: Shape `(batch_size, num_heads, num_queries, head_dim)`.
        key: Shape `(batch_size, num_heads, num_tokens, head_dim)`.
        value: Same shape as `key`.
        bias: Added to the attention logits, shape `(1, num_heads, num_queries, num_tokens)`.
    """
    scale = query.shape[3] ** -0.5
    if query.shape[2] == 1:
        # Under torch.compile, the fused GPU kernel rejects the strides of a one-row bias. One query does not need it.
        return (scale * query @ key.mT + bias).softmax(3) @ value
    if query.is_cpu and bias.requires_grad and not torch.compiler.is_compiling():
        # No fused CPU kernel computes the bias gradient, and torch's fallback makes three more memory passes than
        # this. The attention matrix of one image fits in the CPU cache.
        bias = bias.squeeze(0)
        outputs = [
            torch.baddbmm(bias, q, k.mT, alpha=scale).softmax(2) @ v for q, k, v in zip(query, key, value, strict=True)
        ]
        return torch.stack(outputs)
    return F.scaled_dot_product_attention(query, key, value, attn_mask=bias)


def build_relative_position_index(grid_size: int, num_prefix_tokens: int) -> Tensor:
    """Return the bias table row of each query and key, shape `(num_tokens, num_tokens)`.

    Row 0 serves both the prefix tokens and one corner-to-corner offset, because the published weights were trained so.
    """
    patch_indices = torch.arange(grid_size**2, device="cpu")
    y = patch_indices // grid_size
    x = patch_indices % grid_size
    y_offsets = y[:, None] - y + grid_size - 1
    x_offsets = x[:, None] - x + grid_size - 1
    index = y_offsets * (2 * grid_size - 1) + x_offsets
    return F.pad(index, (num_prefix_tokens, 0, num_prefix_tokens, 0))


class AttentionBlock(nn.Module):
    """Pre-norm transformer block with a learned relative position bias."""

    def __init__(self, dim: int, grid_size: int, drop_path_rate: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.norm2 = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.proj = nn.Linear(dim, dim)
        self.mlp = Mlp(dim, 4 * dim)
        self.drop_path = DropPath(drop_path_rate)
        num_offsets = (2 * grid_size - 1) ** 2
        self.bias_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(num_offsets + 1, NUM_HEADS), std=0.02))
        self.cached_bias: Tensor | None = None

    def get_attention_bias(self, bias_index: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a contiguous `(1, num_heads, num_queries, num_tokens)` bias in `dtype`, as fused attention needs."""
        bias = self.bias_table.T.index_select(1, bias_index.flatten())
        return bias.view(1, NUM_HEADS, *bias_index.shape).to(dtype)

    def forward(self, x: Tensor, bias_index: Tensor) -> Tensor:
        """Return the first `num_queries` output tokens.

        Args:
            x: Shape `(batch_size, num_tokens, dim)`.
            bias_index: Rows of `bias_table`, shape `(num_queries, num_tokens)`.
        """
        num_queries = len(bias_index)
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, NUM_HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        bias = self.get_attention_bias(bias_index, query.dtype) if self.cached_bias is None else self.cached_bias
        attended = compute_attention(query[:, :, :num_queries], key, value, bias)
        x = x[:, :num_queries] + self.drop_path(self.proj(attended.transpose(1, 2).flatten(2)))
        return x + self.drop_path(self.mlp(self.norm2(x)))


def _run_block(block: nn.Module, *inputs: Tensor, grad_checkpointing: bool) -> Tensor:
    if grad_checkpointing and torch.is_grad_enabled():
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)


class AttentionStage(nn.Module):
    """Overlapping patch embedding with stride 2, then attention over the class, metadata and patch tokens."""

    bias_index: Tensor

    def __init__(
        self,
        in_channels: int,
        dim: int,
        grid_size: int,
        metadata_dims: Sequence[int],
        drop_path_rates: Sequence[float],
        is_last: bool,
    ) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.metadata_dims = list(metadata_dims)
        self.is_last = is_last
        self.patch_conv = nn.Conv2d(in_channels, dim, kernel_size=3, stride=2, padding=1)
        self.patch_norm = nn.LayerNorm(dim)
        self.class_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, dim), std=0.02))
        self.metadata = nn.ModuleList(MetadataEmbedder(group_dim, dim) for group_dim in metadata_dims)
        self.blocks = nn.ModuleList(AttentionBlock(dim, grid_size, rate) for rate in drop_path_rates)
        bias_index = build_relative_position_index(grid_size, num_prefix_tokens=1 + len(metadata_dims))
        self.register_buffer("bias_index", bias_index, persistent=False)

    def forward(self, x: Tensor, metadata: Tensor, grad_checkpointing: bool = False) -> Tensor:
        """Return the class, metadata and patch tokens, in that order. The last stage returns only the class token."""
        patch_tokens = self.patch_norm(self.patch_conv(x).flatten(2).transpose(1, 2))
        groups = metadata.split(self.metadata_dims, 1) if self.metadata_dims else []
        metadata_tokens = [embedder(group)[:, None] for embedder, group in zip(self.metadata, groups, strict=True)]
        class_token = self.class_token.expand(len(x), -1, -1).to(patch_tokens.dtype)
        tokens = torch.cat([class_token, *metadata_tokens, patch_tokens], 1)
        for block in self.blocks:
            tokens = _run_block(block, tokens, self.get_bias_index(block), grad_checkpointing=grad_checkpointing)
        return tokens

    def get_bias_index(self, block: nn.Module) -> Tensor:
        """Return the bias index of `block`. The network's last block needs only the class token as a query."""
        is_last_block = self.is_last and block is self.blocks[-1]
        return self.bias_index[:1] if is_last_block else self.bias_index

    def to_feature_map(self, tokens: Tensor) -> Tensor:
        """Reshape the patch tokens to `(batch_size, dim, grid_size, grid_size)`."""
        patch_tokens = tokens[:, -(self.grid_size**2) :]
        return patch_tokens.mT.unflatten(2, (self.grid_size, self.grid_size))


class MetaFormer(nn.Module):
    """MetaFormer without its classification layer, which belongs to `Classifier`.

    Args:
        name: A key of `METAFORMER_CONFIGS`.
        image_size: Input height and width, divisible by 32.
        metadata_dims: Number of values in each metadata group. Each group becomes one token.
        drop_path_rate: Stochastic depth rate of the last block. It rises linearly from 0 at the first block.
    """

    def __init__(self, name: str, image_size: int, metadata_dims: Sequence[int], drop_path_rate: float = 0.1) -> None:
        super().__init__()
        stem_dim, dims, depths = METAFORMER_CONFIGS[name]
        num_blocks = sum(depths)
        block_rates = [drop_path_rate * index / (num_blocks - 1) for index in range(num_blocks)]
        rates = [block_rates[sum(depths[:stage]) : sum(depths[: stage + 1])] for stage in range(4)]
        self.num_features = dims[3]
        self.grad_checkpointing = False

        self.stem = Stem(stem_dim)
        self.stage1 = create_conv_stage(stem_dim, dims[0], stride=1, drop_path_rates=rates[0])
        self.stage2 = create_conv_stage(dims[0], dims[1], stride=2, drop_path_rates=rates[1])
        self.stage3 = AttentionStage(dims[1], dims[2], image_size // 16, metadata_dims, rates[2], is_last=False)
        self.stage4 = AttentionStage(dims[2], dims[3], image_size // 32, metadata_dims, rates[3], is_last=True)
        self.norm3 = nn.LayerNorm(dims[2])
        self.norm4 = nn.LayerNorm(dims[3])
        self.norm = nn.LayerNorm(dims[3])
        # The paper's aggregation layer. `lift` projects stage 3's class token to stage 4's dimension, and `mix` takes
        # a weighted sum of the two class tokens. Both names are stored keys.
        self.lift = nn.Sequential(Mlp(dims[2], dims[2], dims[3]), nn.LayerNorm(dims[3]))
        self.mix = nn.Conv1d(2, 1, 1)

    def forward(self, images: Tensor, metadata: Tensor) -> Tensor:
        """Return embeddings of shape `(batch_size, num_features)`."""
        x = images
        for block in (self.stem, *self.stage1, *self.stage2):
            x = _run_block(block, x, grad_checkpointing=self.grad_checkpointing)
        stage3_tokens = self.stage3(x, metadata, self.grad_checkpointing)
        stage4_tokens = self.stage4(self.stage3.to_feature_map(stage3_tokens), metadata, self.grad_checkpointing)
        stage3_class_token = self.lift(self.norm3(stage3_tokens[:, 0]))
        stage4_class_token = self.norm4(stage4_tokens[:, 0])
        class_tokens = torch.stack([stage3_class_token, stage4_class_token], 1)
        return self.norm(self.mix(class_tokens)[:, 0])

    def cache_attention_bias(self, dtype: torch.dtype) -> None:
        """Precompute every block's attention bias for inference. The bias tables get no gradients afterwards."""
        for stage in (self.stage3, self.stage4):
            for block in stage.modules():
                if isinstance(block, AttentionBlock):
                    block.cached_bias = block.get_attention_bias(stage.get_bias_index(block), dtype).detach()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Return the parameter name patterns of the blocks, for timm's `group_parameters`."""
        block_patterns = [
            (r"^stage([12])\.(\d+)", None),
            (r"^stage([34])\.blocks\.(\d+)", None),
            (r"^stage([34])\.patch", (0,)),
        ]
        return {"stem": r"^stem", "blocks": block_patterns}
