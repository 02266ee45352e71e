"""What a probe needs from other modules: format 1 heads, and the intermediate features of backbones."""

import pytest
import torch
import torch.nn.functional as F

from fungiclef.checkpoints.migrations import migrate_probe_head
from fungiclef.inference.optimize import optimize_for_inference
from fungiclef.models.probe import BlendedHead
from support import CPU_RUNTIME, create_tiny_model


def test_format_1_head_reproduces_its_scores():
    torch.manual_seed(0)
    shapes = {"centre": [6], "whitening": [6, 6], "prototypes": [3, 6], "exemplars": [6, 6], "linear": [3, 6]}
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    state |= {"exemplar_classes": torch.arange(6) // 2, "blend": torch.tensor([2.0, 3, 4])}
    embeddings = torch.randn(5, 6)
    whitened = F.normalize((F.normalize(embeddings) - state["centre"]) @ state["whitening"])
    prototype_scores = whitened @ state["prototypes"].T
    knn_scores = (whitened @ state["exemplars"].T).view(5, 3, 2).amax(2)
    expected_logits = 2 * prototype_scores + 3 * knn_scores + 4 * whitened @ state["linear"].T

    head = BlendedHead()
    head.load_state_dict(migrate_probe_head(state))
    reloaded_head = BlendedHead()
    reloaded_head.load_state_dict(head.state_dict())
    torch.testing.assert_close(reloaded_head({"output": embeddings}), (expected_logits, prototype_scores.amax(1)))


@pytest.mark.parametrize("backbone_name", ["test_vit", "test_convnext", "test_resnet"])
@torch.no_grad()
def test_extract_features_skips_unused_blocks(backbone_name):
    model = create_tiny_model(f"model.backbone={backbone_name}", "data.image_size=64", "probe.heads=[prototypes]")
    backbone = optimize_for_inference(model.network, CPU_RUNTIME).backbone
    names = backbone.list_default_features()
    images = torch.randn(2, 3, 64, 64)
    features = backbone.extract_features(images, None, names)
    assert len(names) > 1
    assert all(values.ndim == 2 and values.isfinite().all() for values in features)
    torch.testing.assert_close(features[0], backbone(images, None))

    network = backbone.network
    if hasattr(network, "layer4"):
        last_block = network.layer4
    else:
        last_block = (getattr(network, "stages", None) or network.blocks)[-1]
    last_block.register_forward_hook(lambda *_: pytest.fail("The last block ran."))
    torch.testing.assert_close(backbone.extract_features(images, None, names[1:]), features[1:])
