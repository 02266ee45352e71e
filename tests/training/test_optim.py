import pytest
import torch

from fungiclef.training.optim import compute_lr_factor, create_optimizer
from support import METAFORMER_OVERRIDE, create_tiny_config, create_tiny_model


def test_lr_warms_up_then_decays_to_final_fraction():
    config = create_tiny_config("train.epochs=5").train
    factors = [compute_lr_factor(step, 10, config) for step in range(50)]
    assert (factors[0], factors[9], factors[-1]) == pytest.approx((0.1, 1, 0.01))
    assert factors[9:] == sorted(factors[9:], reverse=True)


@pytest.mark.parametrize("backbone", [METAFORMER_OVERRIDE, "model.backbone=test_convnext"])
def test_layer_decay_lowers_lr_of_earlier_layers(backbone):
    model = create_tiny_model(backbone, "train.layer_decay=0.5")
    param_groups = create_optimizer(model.network, model.config.train).param_groups
    lr_by_parameter = {parameter: group["peak_lr"] for group in param_groups for parameter in group["params"]}
    backbone_lrs = [
        lr_by_parameter[parameter]
        for name, parameter in model.network.backbone.named_parameters()
        if ".metadata." not in name and "token" not in name
    ]
    assert backbone_lrs == sorted(backbone_lrs)
    assert backbone_lrs[0] < backbone_lrs[-1] / 8
    assert lr_by_parameter[model.network.head.weight] == 2 * model.config.train.lr


@pytest.mark.parametrize("weight_rms", [0.02, 0.08])
def test_auto_lr_is_proportional_to_weight_rms(weight_rms):
    model = create_tiny_model("train.lr=auto", "train.head_lr_factor=1")
    for parameter in model.network.parameters():
        torch.nn.init.constant_(parameter, -weight_rms)
    param_groups = create_optimizer(model.network, model.config.train).param_groups
    assert [group["peak_lr"] for group in param_groups] == pytest.approx([0.005 * weight_rms] * len(param_groups))
