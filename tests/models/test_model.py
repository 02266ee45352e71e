import pytest
import torch

from fungiclef.errors import UserError
from models_support import BACKBONE_OVERRIDES, VIT_OVERRIDE, create_inputs
from support import METAFORMER_OVERRIDE, RESNET_OVERRIDE, create_tiny_model


@pytest.mark.parametrize("backbone_override", BACKBONE_OVERRIDES)
def test_logits_depend_on_metadata(backbone_override):
    network = create_tiny_model(backbone_override).network.eval()
    images, metadata = create_inputs()
    logits, _ = network.predict(images, metadata)
    logits_without_metadata, _ = network.predict(images, torch.zeros_like(metadata))
    assert (logits - logits_without_metadata).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("overrides", "expected_pattern"),
    [
        (["model.backbone=metaformer_0", "model.pretrained=true"], "github.com/dqshuai/MetaFormer.*model.weights"),
        ([METAFORMER_OVERRIDE, "data.image_size=40"], "data.image_size.*32.*40"),
        (["model.backbone=convnext_tini"], "convnext_tini.*convnext_tiny"),
        (["model.backbone=convnext_tiny.fb_in22"], "convnext_tiny.fb_in22k"),
        (["model.backbone=timm/convnext_tiny"], "hf-hub:timm/convnext_tiny"),
        (["model.backbone=maxvit_pico_rw_256", "data.image_size=112"], "data.image_size=112.*data.image_size=256"),
        (["data.image_size=16"], "data.image_size=16"),
        (["model.method=wsdam"], "model.method.*wsdam.*plain"),
        ([VIT_OVERRIDE, "model.method=mpncov"], "model.method.*model.backbone"),
        (["model.method=dcl", "model.method_options.region=3"], r"model.method_options.region\b.*regions"),
        ([RESNET_OVERRIDE, "model.class_tokens=2"], "model.class_tokens=2.*test_resnet"),
    ],
)
def test_invalid_config_error_names_the_parameter(overrides, expected_pattern):
    with pytest.raises(UserError, match=expected_pattern):
        create_tiny_model(*overrides)
