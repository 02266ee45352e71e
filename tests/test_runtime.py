"""Device selection and launcher detection, with mocked hardware."""

import warnings
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch

from fungiclef.errors import UserError
from fungiclef.runtime import (
    Runtime,
    _check_gpu_architecture,
    count_usable_gpus,
    has_cpu_bf16,
    infer_torchrun_environment,
)
from support import get_warnings

SRUN_ENVIRONMENT = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "3", "SLURM_STEP_NUM_NODES": "1"}
MPIRUN_ENVIRONMENT = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}


def test_gpus_are_not_counted_if_cuda_fails_to_initialize(monkeypatch, caplog, recwarn):
    def fail_to_initialize():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", fail_to_initialize)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert count_usable_gpus.__wrapped__() == 0
    (message,) = get_warnings(caplog)
    assert "580" in message and "cu126" in message
    assert not recwarn


@pytest.mark.parametrize(
    ("environment", "num_gpus", "expected_local_rank"),
    [(SRUN_ENVIRONMENT, 4, "3"), (SRUN_ENVIRONMENT, 1, "0"), (MPIRUN_ENVIRONMENT, 4, "3")],
)
def test_launcher_variables_are_translated(environment, num_gpus, expected_local_rank, monkeypatch):
    monkeypatch.setattr("fungiclef.runtime.count_usable_gpus", lambda: num_gpus)
    variables = infer_torchrun_environment(environment)
    assert [variables[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")] == ["4", "3", expected_local_rank]


@pytest.mark.parametrize(
    "environment",
    [{"SLURM_NTASKS": "4"}, SRUN_ENVIRONMENT | {"WORLD_SIZE": "8"}, SRUN_ENVIRONMENT | {"SLURM_PTY_PORT": "1"}],
    ids=["sbatch", "torchrun", "interactive"],
)
def test_slurm_process_that_is_not_an_srun_task_gets_no_variables(environment):
    assert infer_torchrun_environment(environment) == {}


def test_multi_node_job_requires_master_address():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        infer_torchrun_environment(SRUN_ENVIRONMENT | {"SLURM_STEP_NUM_NODES": "2"})


def test_process_group_timeout_exceeds_one_day(monkeypatch):
    timeouts = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, timeout: timeouts.append(timeout))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    Runtime.initialize()
    assert timeouts[0] > timedelta(days=1)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected_error"),
    [
        ((7, 0), ["sm_75", "sm_120", "compute_120"], r"(?s)sm_70.*cu126"),
        ((12, 0), ["sm_50", "sm_70", "sm_90a"], r"(?s)sm_120.*--upgrade"),
        ((8, 9), ["sm_50", "sm_86"], None),
        ((13, 0), ["sm_75", "sm_120", "compute_120"], None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_gpu_without_kernels_is_rejected(capability, architectures, expected_error, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    with pytest.raises(UserError, match=expected_error) if expected_error else nullcontext():
        _check_gpu_architecture(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("flag", "has_onednn", "expected"),
    [("avx512_bf16", True, True), ("bf16", True, True), ("bf16", False, False), ("avx2", True, False)],
)
def test_cpu_bf16_needs_instructions_and_onednn(flag, has_onednn, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
    assert has_cpu_bf16() == expected
