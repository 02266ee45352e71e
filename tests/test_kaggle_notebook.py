import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from fungiclef.data.dataset import Dataset
from support import PROJECT_ROOT, read_predictions, run_command, write_file

PAUSED_EXIT_CODE = 75


def test_notebook_resumes_across_sessions_and_submits_without_the_training_cell(
    trained_run, data_directory, tmp_path, monkeypatch
):
    notebook = json.loads((PROJECT_ROOT / "notebooks" / "kaggle.ipynb").read_text())
    assert notebook["metadata"]["kaggle"]["accelerator"] == "nvidiaTeslaT4"
    code_cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    settings_cell, train_cell, submit_cell = code_cells
    monkeypatch.chdir(tmp_path)

    def run_session(output_directory, previous_output_directory, *cells):
        namespace = {}
        exec(settings_cell, namespace)
        namespace.update(
            REPOSITORY=PROJECT_ROOT, DATA=data_directory, OUT=output_directory, EARLIER=previous_output_directory
        )
        for cell in cells:
            exec(cell, namespace)

    def run_fake_subprocess(arguments, env, check=False):
        """Run infer.py in this process. Simulate a recipe that pauses, and finishes once it finds its cache."""
        if Path(arguments[1]).name == "infer.py":
            return run_command("infer", *arguments[2:])
        cache_entry = Path(env["FUNGICLEF_CACHE"], "embeddings", "entry")
        if not cache_entry.exists():
            write_file(cache_entry, "")
            return subprocess.CompletedProcess(arguments, PAUSED_EXIT_CODE)
        shutil.copy(trained_run / "model.safetensors", arguments[arguments.index("--out") + 1])
        return subprocess.CompletedProcess(arguments, 0)

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "subprocess", SimpleNamespace(run=run_fake_subprocess))
        run_session("first", None, train_cell, submit_cell)
        assert not Path("submission.csv").exists()
        run_session("second", "first", train_cell)
        run_session("offline", "second", submit_cell)
    assert read_predictions("submission.csv").keys() == set(Dataset(data_directory).get_table("test")["observation"])
