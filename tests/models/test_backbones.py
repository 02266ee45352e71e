import pytest
import torch

from support import create_tiny_model


def test_architecture_without_img_size_argument_is_created():
    with torch.device("meta"):
        backbone = create_tiny_model("model.backbone=poolformer_s12").network.backbone
    assert backbone.num_features == 512


@pytest.mark.parametrize(("name", "expected_size"), [("test_resnet", 4), ("densenet121", 2), ("dla34", 2)])
def test_output_stride_applies_only_where_supported(name, expected_size):
    model = create_tiny_model(f"model.backbone={name}", "model.method=mpncov", "model.output_stride=16")
    feature_maps = model.network.backbone.forward_features(torch.zeros(2, 3, 64, 64))
    assert feature_maps.shape[2:] == (expected_size, expected_size)
