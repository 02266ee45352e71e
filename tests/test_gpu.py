"""The GPU-only code paths. conftest.py hides the GPUs from this process, so they run in a child process."""

import shutil
import subprocess
import sys

import pytest

from support import PROJECT_ROOT, get_gpu_environment

EXIT_NO_GPU = 77


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="requires an NVIDIA driver")
def test_mixed_precision_compilation_and_resuming_on_gpu():
    environment = get_gpu_environment()
    detection_script = f"import sys, torch; sys.exit(0 if torch.cuda.is_available() else {EXIT_NO_GPU})"
    if subprocess.run([sys.executable, "-c", detection_script], env=environment).returncode == EXIT_NO_GPU:
        pytest.skip("torch finds no usable GPU")

    command = [sys.executable, PROJECT_ROOT / "benchmarks" / "gpu_paths.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "On cuda" in result.stdout
    assert "MetaFormer in fp16: ok" in result.stdout
