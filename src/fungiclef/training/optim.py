"""AdamW with layer-wise learning rate decay, its schedule, and block freezing."""

import math
from collections import defaultdict

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fungiclef.config.schema import TrainConfig
from fungiclef.models.classifier import Classifier

_NO_WEIGHT_DECAY_SUFFIXES = ("bias_table", "token", "pos_embed", "centres")
_AUTO_LR_PER_WEIGHT_RMS = 0.005


def create_optimizer(network: Classifier, config: TrainConfig) -> torch.optim.AdamW:
    """Create AdamW over the trainable parameters. Each group has a `peak_lr`, which the schedule scales."""
    depths_from_output = _get_depths_from_output(network)
    peak_lr = compute_auto_lr(network) if config.lr == "auto" else config.lr
    parameters_by_group = defaultdict(list)
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        is_pretrained = name in depths_from_output
        lr_scale = config.layer_decay ** depths_from_output[name] if is_pretrained else config.head_lr_factor
        has_weight_decay = parameter.ndim > 1 and not name.endswith(_NO_WEIGHT_DECAY_SUFFIXES)
        weight_decay = config.weight_decay if has_weight_decay else 0
        parameters_by_group[peak_lr * lr_scale, weight_decay].append(parameter)
    param_groups = [
        {"params": parameters, "peak_lr": lr, "weight_decay": weight_decay}
        for (lr, weight_decay), parameters in parameters_by_group.items()
    ]
    return torch.optim.AdamW(param_groups, fused=True)


def compute_auto_lr(network: Classifier) -> float:
    """Return a peak learning rate that is proportional to the median RMS of the backbone's weight matrices.

    Adam moves each weight by about the learning rate, and ConvNeXt's weights are four times as large as DINOv2's.
    """
    matrices = [parameter.detach() for parameter in network.backbone.parameters() if parameter.ndim > 1]
    rms_values = torch.stack([matrix.square().mean().sqrt() for matrix in matrices])
    return float(f"{_AUTO_LR_PER_WEIGHT_RMS * rms_values.median():.2g}")  # rounded, so that all devices agree


def compute_lr_factor(step: int, steps_per_epoch: int, config: TrainConfig) -> float:
    """Return the fraction of the peak learning rate at `step`: linear warmup, then cosine decay."""
    total_steps = steps_per_epoch * config.epochs
    warmup_steps = min(round(config.warmup_epochs * steps_per_epoch), total_steps // 2)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = (step - warmup_steps) / max(1, total_steps - 1 - warmup_steps)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return config.final_lr_share + (1 - config.final_lr_share) * cosine


def freeze_blocks(network: Classifier, fraction: float) -> None:
    """Freeze the first `fraction` of the backbone's blocks."""
    depths_from_output = _get_depths_from_output(network)
    num_blocks = max(depths_from_output.values()) + 1
    num_trainable_blocks = round((1 - fraction) * num_blocks)
    for name, parameter in network.named_parameters():
        if name in depths_from_output and depths_from_output[name] >= num_trainable_blocks:
            parameter.requires_grad_(False)


def set_train_mode(network: nn.Module, is_single_image: bool = False) -> None:
    """Enter train mode. BatchNorm stays in eval mode if it is frozen, or if one image gives no batch statistics."""
    network.train()
    for module in network.modules():
        if isinstance(module, _BatchNorm):
            is_frozen = module.affine and not module.weight.requires_grad
            if is_frozen or is_single_image:
                module.eval()


def _get_depths_from_output(network: Classifier) -> dict[str, int]:
    """Map each pretrained parameter's name to the number of blocks that follow it. New layers are omitted."""
    depths = network.backbone.get_parameter_depths()
    max_depth = max(depths.values())
    return {f"backbone.{name}": max_depth - depth for name, depth in depths.items() if ".metadata." not in name}
