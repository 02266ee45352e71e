"""The device, the autocast dtype, and the process group of a job under torchrun, srun or mpirun."""

import ctypes
import logging
import os
import platform
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils._triton import has_triton

from fungiclef.errors import UserError

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A rank may wait hours for another rank's fold or probe. torch's defaults are 10 minutes (NCCL) and 30 (gloo).
_PROCESS_GROUP_TIMEOUT = timedelta(days=14)
_INSTALL_CU126_COMMAND = (
    "pip install --force-reinstall 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126"
)

# From linux/prctl.h
_PR_SET_PDEATHSIG = 1
# From glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class Runtime:
    """This process's device, autocast dtype and rank. The collective operations also work in a single process."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, precision: str = "auto") -> Self:
        """Select the device and the dtype, and join the process group if the job has several ranks.

        Args:
            precision: "fp32", "bf16", "fp16", or "auto" for the fastest one that the hardware supports.
        """
        disable_malloc_trim()
        os.environ.update(infer_torchrun_environment(os.environ))
        device = _initialize_cuda_device() if count_usable_gpus() else torch.device("cpu")
        dtype = _select_dtype(device) if precision == "auto" else _DTYPES[precision]
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(device, dtype)
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
        return cls(device, dtype, dist.get_rank(), dist.get_world_size())

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def can_compile(self) -> bool:
        """Whether torch.compile can generate GPU kernels. Triton needs compute capability 7.5 (T4) or higher."""
        return self.is_cuda and torch.cuda.get_device_capability(self.device) >= (7, 5) and has_triton()

    @property
    def num_cpu_cores(self) -> int:
        """The number of CPU cores for each rank on this node."""
        num_node_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, num_node_cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over the ranks."""
        return self._all_reduce(values, "MAX")

    def all_reduce_min(self, *values: float) -> list[float]:
        """Return the minimum of each value over the ranks."""
        return self._all_reduce(values, "MIN")

    def barrier(self) -> None:
        """Block until every rank has called this method."""
        self.all_reduce_max(0)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_tensors(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite `tensors` with their values on rank 0."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            contiguous = tensor.detach().contiguous()
            dist.broadcast(contiguous, 0)
            tensor.detach().copy_(contiguous)

    def _all_reduce(self, values: tuple[float, ...], operation: str) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)  # on the CPU, so that no rank synchronizes its GPU
        if self.world_size > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()


@cache
def count_usable_gpus() -> int:
    """Return the number of GPUs, or 0 with a warning if CUDA fails to initialize. torch counts them even then."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")
        is_available = torch.cuda.is_available()
        num_gpus = torch.cuda.device_count()
    if num_gpus and not is_available:
        logger.warning(
            "Found a GPU, but torch (built for CUDA %s) cannot initialize it. Running on the CPU.\n"
            "The usual cause is an old NVIDIA driver: CUDA 13 needs version 580 or later (see nvidia-smi).\n"
            "Update the driver or, for a GPU older than Blackwell, install the cu126 build:\n  %s",
            torch.version.cuda,
            _INSTALL_CU126_COMMAND,
        )
    return num_gpus if is_available else 0


def has_cpu_bf16() -> bool:
    """Return True if the CPU has bf16 instructions (x86 or Arm) and torch has oneDNN, whose kernels use them."""
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16", False) or capabilities.get("bf16", False)
    return has_instructions and torch.backends.mkldnn.is_available()


def infer_torchrun_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return torchrun's environment variables for a rank that srun or mpirun launched, and {} for other processes."""
    if "WORLD_SIZE" in environment or "SLURM_PTY_PORT" in environment:  # the second is an interactive shell
        return {}
    if int(environment.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        world_size = environment["OMPI_COMM_WORLD_SIZE"]
        rank = environment["OMPI_COMM_WORLD_RANK"]
        local_rank = environment["OMPI_COMM_WORLD_LOCAL_RANK"]
        is_single_node = environment["OMPI_COMM_WORLD_LOCAL_SIZE"] == world_size
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # sbatch without srun does not set it
        world_size = environment["SLURM_STEP_NUM_TASKS"]
        rank = environment["SLURM_PROCID"]
        local_rank = environment["SLURM_LOCALID"] if count_usable_gpus() > 1 else "0"  # a task may see only one GPU
        is_single_node = environment["SLURM_STEP_NUM_NODES"] == "1"
    else:
        return {}
    if not is_single_node and "MASTER_ADDR" not in environment:
        raise UserError("This job spans several nodes, but MASTER_ADDR is not set. Set it to the first node's name.")
    job_port = 20_000 + int(environment.get("SLURM_JOB_ID", 0)) % 10_000
    return {
        "WORLD_SIZE": world_size,
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "MASTER_ADDR": environment.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": environment.get("MASTER_PORT", str(job_port)),
    }


def set_parent_death_signal(signal_number: signal.Signals, parent_pid: int) -> None:
    """Have Linux send `signal_number` to this process when the thread that forked it in `parent_pid` exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number))
    if os.getppid() != parent_pid:  # the parent exited before the call
        os._exit(1)


def disable_malloc_trim() -> None:
    """Make glibc retain freed memory. By default it unmaps each large tensor, and the next one incurs page faults."""
    # The top pad is the size of the per-thread heaps, which ignore the trim threshold.
    _set_malloc_options({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 64 << 20})


@contextmanager
def malloc_trim_disabled() -> Iterator[None]:
    """Apply `disable_malloc_trim` during a library call, then release the memory and restore the allocator."""
    disable_malloc_trim()
    try:
        yield
    finally:
        # glibc cannot report its options. These are the values that it adapts to in a program with large arrays.
        _set_malloc_options(
            {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20, _M_TOP_PAD: 128 << 10}
        )


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL("libc.so.6")
    for parameter, value in options.items():
        libc.mallopt(parameter, value)
    libc.malloc_trim(0)


def _initialize_cuda_device() -> torch.device:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    num_gpus = torch.cuda.device_count()
    if device.index >= num_gpus:
        raise UserError(f"LOCAL_RANK is {device.index}, but this node has {num_gpus} GPUs. Lower --nproc-per-node.")
    _check_gpu_architecture(device)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True  # autotunes the convolutions once for each input shape
    return device


def _check_gpu_architecture(device: torch.device) -> None:
    """Raise UserError if torch has no kernels for `device`. torch itself only fails at the first kernel launch."""
    major, minor = torch.cuda.get_device_capability(device)
    architectures = torch.cuda.get_arch_list()
    capabilities = [int(name[3:].rstrip("af")) for name in architectures if name.startswith("sm_")]
    has_ptx = any(name.startswith("compute_") for name in architectures)  # the driver compiles PTX for newer GPUs
    if not capabilities:  # ROCm
        return
    if 10 * major + minor < min(capabilities):
        install_command = _INSTALL_CU126_COMMAND
    elif major > max(capabilities) // 10 and not has_ptx:
        install_command = "pip install --upgrade --force-reinstall torch torchvision"
    else:
        return
    raise UserError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}). "
        f"Install a build that has them:\n  {install_command}"
    )


def _select_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 only where the hardware has it: emulated bf16 is slower than fp16 and fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if has_cpu_bf16() else torch.float32
