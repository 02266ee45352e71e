"""Backbones from timm and open_clip repositories, read from an offline hub cache or a local directory."""

import json
import shutil

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.checkpoints.migrations import resolve_format_2_model_args
from fungiclef.config.schema import ModelConfig
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.models.backbones import resolve_model_args
from fungiclef.models.hub import read_model_args
from fungiclef.training.datasets import CheckedDataset
from fungiclef.training.initialization import RunInputs, build_initial_model, resolve_image_size
from fungiclef.training.progressive import set_patch_dropout, supports_patch_dropout
from fungiclef.training.run_directory import RunDirectory
from models_support import add_prefix, randomize_tensors
from support import create_tiny_config, create_tiny_model, write_file

IMAGENET_STATISTICS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
INCEPTION_STATISTICS = ([0.5] * 3, [0.5] * 3)
DINOV3_ARCHITECTURE = "vit_small_patch16_dinov3"


@pytest.fixture
def cache_repository(tmp_path, monkeypatch):
    """A function that adds a config file to an offline hub cache, and returns the repository's snapshot directory."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add_config(repository_id, filename, config):
        directory = tmp_path / "hub" / f"models--{repository_id.replace('/', '--')}"
        commit = "0" * 40
        write_file(directory / "refs" / "main", commit)
        return write_file(directory / "snapshots" / commit / filename, json.dumps(config)).parent

    return add_config


@pytest.fixture
def dinov3_override(cache_repository):
    cache_repository("owner/dino", "config.json", {"architecture": DINOV3_ARCHITECTURE, "model_args": {"depth": 3}})
    return "model.backbone=hf-hub:owner/dino"


def embed_without_hub_cache(model, pixels, tmp_path):
    """Save `model`, delete the hub cache, and return the embeddings of the reloaded model."""
    Checkpoint.from_model(model).save(tmp_path / "model.safetensors")
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    network = Checkpoint.load(tmp_path).models[0].network
    return network.embed(network.normalize(pixels), None)


def get_statistics(model):
    model_args = model.network.backbone.model_args
    return list(model_args["mean"]), list(model_args["std"])


def test_bvra_resnet_loads_with_imagenet_statistics(cache_repository, tmp_path):
    published_network = timm.create_model("test_resnet", num_classes=7).eval()
    config = {"architecture": "test_resnet", "input_size": [3, 32, 32], "num_classes": 7}
    directory = cache_repository("BVRA/fungi", "config.json", config)
    torch.save(published_network.state_dict(), directory / "pytorch_model.bin")
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    mean, std = torch.tensor(IMAGENET_STATISTICS).view(2, 3, 1, 1)
    feature_maps = published_network.forward_features((pixels / 255 - mean) / std)
    expected = published_network.forward_head(feature_maps, pre_logits=True)

    backbones = ["hf-hub:BVRA/fungi", f"local-dir:{directory}"]
    models = [create_tiny_model(f"model.backbone={backbone}", "model.pretrained=true") for backbone in backbones]
    for model in models:
        torch.testing.assert_close(embed_without_hub_cache(model, pixels, tmp_path), expected)


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("swin_base_patch4_window12_384", IMAGENET_STATISTICS),
        ("convnext_base.fb_in22k", IMAGENET_STATISTICS),
        ("resnext50_32x4d", IMAGENET_STATISTICS),
        ("vit_base_patch16_224", INCEPTION_STATISTICS),
        ("beit_base_patch16_384", INCEPTION_STATISTICS),
        ("tf_efficientnet_b3", INCEPTION_STATISTICS),
    ],
)
def test_bvra_statistics_depend_on_the_architecture(architecture, expected, cache_repository):
    cache_repository("BVRA/fungi", "config.json", {"architecture": architecture, "num_classes": 7})
    model_args = read_model_args("hf-hub:BVRA/fungi")
    assert (list(model_args["mean"]), list(model_args["std"])) == expected


def test_format_2_run_keeps_its_statistics_and_embedding_key(cache_repository, data_directory, tmp_path):
    cache_repository("BVRA/fungi", "config.json", {"architecture": "test_resnet", "num_classes": 7})
    backbone_override = "model.backbone=hf-hub:BVRA/fungi"
    inputs = RunInputs.from_config(create_tiny_config(backbone_override), CheckedDataset(Dataset(data_directory)))
    current_run = RunDirectory(tmp_path / "current")
    format_2_run = RunDirectory(tmp_path / "format_2")
    current_model = build_initial_model(inputs, current_run)
    write_file(current_run.resume_path, "")
    write_file(format_2_run.resume_path, "")
    format_2_model = build_initial_model(inputs, format_2_run)

    assert get_statistics(build_initial_model(inputs, current_run)) == IMAGENET_STATISTICS
    assert get_statistics(format_2_model) == INCEPTION_STATISTICS
    torch.testing.assert_close(
        format_2_model.network.backbone.state_dict(), current_model.network.backbone.state_dict()
    )
    assert format_2_model.compute_embedding_key() != current_model.compute_embedding_key()

    Checkpoint.from_model(format_2_model).save(tmp_path / "model.safetensors")
    assert get_statistics(Checkpoint.load(tmp_path).models[0]) == INCEPTION_STATISTICS
    assert get_statistics(create_tiny_model(backbone_override, f"model.weights={tmp_path}")) == INCEPTION_STATISTICS


@pytest.mark.usefixtures("dinov3_override")
@pytest.mark.parametrize("backbone", [f"{DINOV3_ARCHITECTURE}.lvd1689m", "hf-hub:owner/dino"])
def test_dinov3_uses_token_pooling_except_in_format_2_runs(backbone):
    config = ModelConfig(backbone=backbone)
    assert resolve_model_args(config)["arguments"]["global_pool"] == "token"
    assert "global_pool" not in resolve_format_2_model_args(config)["arguments"]


def test_dinov3_embedding_is_the_class_token(dinov3_override):
    images = torch.randn(2, 3, 32, 32)
    backbone = create_tiny_model(dinov3_override).network.eval().backbone
    class_token = backbone.network.forward_features(images)[:, 0]
    torch.testing.assert_close(backbone(images, None), class_token)
    assert "class-2" in backbone.list_default_features()
    torch.testing.assert_close(backbone.extract_features(images, None, ["class-2", "output"])[1], class_token)

    two_token_backbone = create_tiny_model(dinov3_override, "model.class_tokens=2").network.eval().backbone
    torch.testing.assert_close(two_token_backbone(images, None)[:, 384:], F.rms_norm(class_token, (384,)))


def test_dinov3_supports_patch_dropout(dinov3_override):
    network = create_tiny_model(dinov3_override).network.train()
    assert supports_patch_dropout(network)
    set_patch_dropout(network, 0.5)
    tokens = network.backbone.forward_features(torch.randn(2, 3, 32, 32))
    assert tokens.shape[1] == network.backbone.network.num_prefix_tokens + 2


def test_dinov3_probe_image_size_is_a_multiple_of_the_patch_size(dinov3_override, tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "image.png")
    probe_overrides = ["data.image_size=224", "probe.heads=[prototypes]", "probe.max_enlargement=1"]
    config = create_tiny_config(dinov3_override, *probe_overrides)
    assert resolve_image_size(config, [str(tmp_path / "image.png")]).data.image_size == 48


def test_weights_file_overrides_the_repository_weights(cache_repository, tmp_path):
    config = {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": {"mean": [0.1, 0.2, 0.3]}}
    cache_repository("owner/vit", "config.json", config)
    state_dict = randomize_tensors(timm.create_model("test_vit", depth=2, img_size=32, num_classes=0).state_dict())
    weights_path = tmp_path / "weights.safetensors"
    save_file(state_dict, weights_path)

    model = create_tiny_model("model.backbone=hf-hub:owner/vit", f"model.weights={weights_path}", "model.std=[1,1,1]")
    torch.testing.assert_close(model.network.backbone.network.state_dict(), state_dict)
    assert model.network.mean.flatten().tolist() == pytest.approx([25.5, 51, 76.5])
    assert (model.network.std == 255).all()


@pytest.mark.parametrize("quick_gelu", [False, True])
def test_open_clip_vit_matches_a_reference_implementation(quick_gelu, cache_repository, tmp_path):
    vision_cfg = {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8}
    config = {
        "model_cfg": {"vision_cfg": vision_cfg, "quick_gelu": quick_gelu},
        "preprocess_cfg": {"mean": [0.25] * 3, "std": [0.5] * 3},
    }
    cache_repository("owner/clip", "config.json", {"model_type": "clip"})
    directory = cache_repository("owner/clip", "open_clip_config.json", config)

    activation = (lambda x: x * (1.702 * x).sigmoid()) if quick_gelu else F.gelu
    block = torch.nn.TransformerEncoderLayer(32, 2, 128, 0, activation, batch_first=True, norm_first=True)
    shapes = {"conv1.weight": (32, 3, 8, 8), "class_embedding": (32,), "positional_embedding": (17, 32)}
    shapes |= {f"{norm}.{parameter}": (32,) for norm in ("ln_pre", "ln_post") for parameter in ("weight", "bias")}
    shapes["proj"] = (32, 9)
    visual = {name: torch.randn(shape) for name, shape in shapes.items()}
    open_clip_renames = {"self_": "", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj", "norm": "ln_"}
    for name, tensor in block.state_dict().items():
        for substring, replacement in open_clip_renames.items():
            name = name.replace(substring, replacement)
        visual[f"transformer.resblocks.0.{name}"] = tensor
    state_dict = add_prefix(visual, "visual.") | {"logit_scale": torch.ones(())}
    save_file(state_dict, directory / "open_clip_model.safetensors")

    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    patches = F.conv2d((pixels / 255 - 0.25) / 0.5, visual["conv1.weight"], stride=8).flatten(2).mT
    tokens = torch.cat([visual["class_embedding"][None, None], patches], 1) + visual["positional_embedding"]
    tokens = block(F.layer_norm(tokens, (32,), visual["ln_pre.weight"], visual["ln_pre.bias"]))
    expected = F.layer_norm(tokens[:, 0], (32,), visual["ln_post.weight"], visual["ln_post.bias"])

    model = create_tiny_model("model.backbone=hf-hub:owner/clip", "model.pretrained=true")
    torch.testing.assert_close(embed_without_hub_cache(model, pixels, tmp_path), expected)


@pytest.mark.parametrize(
    ("filename", "config", "expected_pattern"),
    [
        ("config.json", {"model_type": "vit"}, "transformers"),
        ("open_clip_config.json", {"model_cfg": {"vision_cfg": {"layers": [3, 4]}}}, "ViT.*model.backbone"),
        ("config.json", {"architecture": "test_vit"}, "model.safetensors"),
        ("open_clip_config.json", {}, "model_cfg"),
    ],
    ids=["other library", "CLIP ResNet", "no weights", "malformed config"],
)
def test_unsupported_repository_is_rejected(filename, config, expected_pattern, tmp_path):
    write_file(tmp_path / filename, json.dumps(config))
    with pytest.raises(UserError, match=expected_pattern):
        create_tiny_model(f"model.backbone=local-dir:{tmp_path}", "model.pretrained=true")


@pytest.mark.usefixtures("cache_repository")
def test_uncached_repository_in_offline_mode_names_the_variable():
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        create_tiny_model("model.backbone=hf-hub:owner/absent")
