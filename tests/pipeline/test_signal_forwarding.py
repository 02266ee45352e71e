import pytest

from fungiclef.errors import Paused
from fungiclef.pipeline.stages import run_subprocess
from support import linux_only


@linux_only
def test_stage_forwards_sigterm_and_waits_for_child_to_save(tmp_path):
    script = """trap 'sleep 0.2; touch "$0"; exit' TERM; kill -TERM $PPID; for _ in {1..200}; do sleep 0.05; done"""
    with pytest.raises(Paused):
        run_subprocess(["bash", "-c", script, str(tmp_path / "saved")])
    assert (tmp_path / "saved").exists()
