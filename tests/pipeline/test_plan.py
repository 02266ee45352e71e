import pytest

from fungiclef.data.dataset import Dataset
from fungiclef.pipeline import estimate
from fungiclef.pipeline.plan import build_plan
from fungiclef.pipeline.recipe import load_recipe
from support import CPU_RUNTIME, write_file

RECIPE = """
models:
  - {config: demo_convnext, name: a}
  - {config: demo_convnext, name: b}
  - {config: demo_convnext, name: large-data-only, min_photos: 100000}
"""


@pytest.mark.parametrize("flops", [1e6, 1e12])
def test_plan_depends_on_data_size_but_not_on_device_speed(flops, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "measure_matmul_flops", lambda _: flops)
    recipe, runs = load_recipe(write_file(tmp_path / "recipe.yaml", RECIPE))
    runs = build_plan(recipe, runs, Dataset(data_directory), CPU_RUNTIME, 1, tmp_path / "out")
    assert {run.name: run.config.data.image_size for run in runs} == {"a": 64, "b": 64}
