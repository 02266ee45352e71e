"""`optimize_for_inference` on each backbone family."""

import copy

import pytest
import torch

from fungiclef.inference.optimize import optimize_for_inference
from fungiclef.runtime import Runtime
from models_support import BACKBONE_OVERRIDES, VIT_OVERRIDE, create_inputs
from support import CPU_RUNTIME, create_tiny_model


@pytest.mark.parametrize(
    "overrides", [*BACKBONE_OVERRIDES, f"{VIT_OVERRIDE} model.class_tokens=3", "model.backbone=test_vit2"]
)
@pytest.mark.parametrize("cpu_capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@torch.no_grad()
def test_optimized_network_matches_the_original(overrides, cpu_capability, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cpu_capability)
    network = create_tiny_model(*overrides.split()).network
    runtime = Runtime(CPU_RUNTIME.device, dtype)
    network.train().predict(*create_inputs())  # updates the BatchNorm statistics, so that folding them has an effect
    original_state_dict = copy.deepcopy(network.state_dict())
    expected = network.eval().predict(*create_inputs())

    with runtime.autocast():
        actual = optimize_for_inference(network, runtime).predict(*create_inputs())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
    torch.testing.assert_close(network.state_dict(), original_state_dict, atol=0, rtol=0)


def test_only_full_batches_are_compiled_and_a_failure_falls_back_to_eager(monkeypatch, caplog):
    compiled_batch_sizes = []

    def raise_compile_error(images, metadata):
        compiled_batch_sizes.append(len(images))
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_compile_error)
    network = create_tiny_model().network.eval()
    optimized_network = optimize_for_inference(network, CPU_RUNTIME, compiled_batch_size=3)
    images, metadata = create_inputs()
    for batch_size in (2, 3, 3):
        batch = (images[:batch_size], metadata[:batch_size])
        torch.testing.assert_close(optimized_network.predict(*batch), network.predict(*batch))
    assert compiled_batch_sizes == [3]
    assert "no C compiler" in caplog.text
