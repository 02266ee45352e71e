"""Downloads of pretrained weights, against a mock hub on the loopback interface."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import load, save

import fungiclef
from fungiclef.errors import UserError
from models_support import create_backbone_network
from support import create_tiny_model, train_run, write_file

RESNET_URL_PATH = "/timm/test_resnet.r160_in1k/resolve/main/model.safetensors"
PRETRAINED_RESNET_OVERRIDES = ("model.backbone=test_resnet.r160_in1k", "model.pretrained=true")


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        status, error_code = self.server.error or ((404, "EntryNotFound") if content is None else (200, ""))
        body = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.max_bytes])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.files = {}  # content by URL path
        self.requests = []
        self.error = None  # (HTTP status, hub error code) of every response
        self.max_bytes = None  # truncates every response body


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": 10**12,  # overflows a socket's timeout
    }
    for name, value in constants.items():
        monkeypatch.setattr(hub_constants, name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's retry backoff
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def resnet_bytes():
    state_dict = timm.create_model("test_resnet").state_dict()
    return save({name: tensor.contiguous() for name, tensor in state_dict.items()})


@pytest.mark.parametrize("source", ["registry", "timm", "open_clip"])
def test_cached_weights_load_without_a_request(source, hub, resnet_bytes):
    open_clip_config = {"model_cfg": {"vision_cfg": {"timm_model_name": "test_resnet"}}}
    repository_files = {
        "timm": {"config.json": b'{"architecture": "test_resnet"}', "model.safetensors": resnet_bytes},
        "open_clip": {
            "open_clip_config.json": json.dumps(open_clip_config).encode(),
            "open_clip_model.safetensors": resnet_bytes,
            "model.safetensors": save({"transformers.weight": torch.ones(1)}),
        },
    }
    hub.files[RESNET_URL_PATH] = resnet_bytes
    overrides = list(PRETRAINED_RESNET_OVERRIDES)
    if source != "registry":
        hub.files |= {f"/owner/name/resolve/main/{name}": body for name, body in repository_files[source].items()}
        overrides.append("model.backbone=hf-hub:owner/name")

    for is_cached in (False, True):
        hub.requests.clear()
        network = create_backbone_network(*overrides)
        torch.testing.assert_close(network.conv1[0].weight, load(resnet_bytes)["conv1.0.weight"])
        assert bool(hub.requests) != is_cached


@pytest.mark.parametrize("backbone", ["test_resnet.r160_in1k", "hf-hub:owner/name"])
@pytest.mark.parametrize(
    ("error", "expected_pattern"),
    [
        ((401, "GatedRepo"), "https://huggingface.co/.*HF_TOKEN"),
        ((404, "RepoNotFound"), "model.backbone.*HF_TOKEN"),
        ((503, ""), "HTTP 503"),
        ((403, ""), "HTTP 403.*HF_TOKEN"),
    ],
)
def test_http_error_is_reported_with_its_cause(backbone, error, expected_pattern, hub):
    hub.error = error
    with pytest.raises(UserError, match=expected_pattern) as exception_info:
        create_tiny_model(f"model.backbone={backbone}", "model.pretrained=true")
    assert "local-dir" not in str(exception_info.value)  # the hint for an unreachable hub


def test_unreachable_hub_is_reported_with_the_offline_alternatives(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match=r"Connect.*local-dir.*model\.weights"):
        create_tiny_model(*PRETRAINED_RESNET_OVERRIDES)


def test_interrupted_download_stops_training_and_can_be_retried(hub, resnet_bytes, data_directory, tmp_path):
    hub.files[RESNET_URL_PATH] = resnet_bytes
    hub.max_bytes = 1000
    with pytest.raises(UserError, match=r"model\.safetensors.*timm/test_resnet") as exception_info:
        train_run(data_directory, tmp_path / "run", *PRETRAINED_RESNET_OVERRIDES)
    assert "local-dir" not in str(exception_info.value)
    hub.max_bytes = None
    create_tiny_model(*PRETRAINED_RESNET_OVERRIDES)


def test_corrupt_cache_entry_is_reported_with_its_path(hub, resnet_bytes, tmp_path):
    hub.files[RESNET_URL_PATH] = resnet_bytes[:-100]
    with pytest.raises(UserError, match=re.escape(str(tmp_path / "hub"))):
        create_tiny_model(*PRETRAINED_RESNET_OVERRIDES)


def test_recipe_fetches_all_weights_before_its_first_stage(hub, data_directory, tmp_path):
    models = [
        {"name": "first", "config": "demo_convnext"},
        {"name": "second", "config": "demo_convnext", "set": list(PRETRAINED_RESNET_OVERRIDES)},
    ]
    recipe_path = write_file(tmp_path / "recipe.yaml", json.dumps({"models": models}))
    hub.error = (503, "")
    with pytest.raises(UserError, match="HTTP 503"):
        fungiclef.run_recipe(recipe_path, data=data_directory, out=tmp_path / "out", overrides=["train.epochs=1"])
    assert not (tmp_path / "out" / "runs").exists()
