import json
import shutil

import pytest
from PIL import Image

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.inference.training_images import REFERENCE_PATHS_FILE, find_training_images
from inference_support import copy_checkpoint
from support import run_command, write_file


@pytest.fixture
def count_training_images(test_table, tmp_path):
    """A function that writes names.html for one image, and returns the number of training images on that page."""

    def count_images(checkpoint_path, *options):
        page = tmp_path / "names.html"
        run_command(
            "infer", "--ckpt", checkpoint_path, test_table["path"][0], "--out", page, "--tta", "centre", *options
        )
        return page.read_text().count("data:image/jpeg") - 1

    return count_images


def test_page_shows_training_images_from_the_run_or_the_data_option(
    trained_run, data_directory, count_training_images, tmp_path
):
    assert count_training_images(trained_run) == 10

    run_without_paths = shutil.copytree(trained_run, tmp_path / "run")
    (run_without_paths / REFERENCE_PATHS_FILE).unlink()
    assert count_training_images(run_without_paths) == 10

    export_path = fungiclef.load(trained_run).export(tmp_path / "export")
    assert count_training_images(export_path) == 0
    assert "--data" in (tmp_path / "names.html").read_text()
    assert count_training_images(export_path, "--data", data_directory) == 10

    recipe_directory = write_file(export_path.with_name("stages.json"), "{}").parent
    shutil.copytree(trained_run, recipe_directory / "runs" / "a")
    assert count_training_images(recipe_directory) == 10


def test_untrusted_run_cannot_embed_a_local_image(trained_run, data_copy, count_training_images, tmp_path):
    private_directory = tmp_path / "private"
    private_directory.mkdir()
    image_ids = Dataset(data_copy).train_val_table["image_id"]
    paths = {image_id: str(private_directory / f"private-{image_id}") for image_id in image_ids}
    for path in paths.values():
        Image.new("RGB", (8, 8), "red").save(path, "JPEG")

    untrusted_run = tmp_path / "untrusted"
    copy_checkpoint(
        trained_run / "model.safetensors",
        untrusted_run / "model.safetensors",
        edit_reference=lambda reference: reference.update(paths=[paths[image_id] for image_id in reference["photos"]]),
    )
    write_file(untrusted_run / REFERENCE_PATHS_FILE, json.dumps(paths))
    assert count_training_images(untrusted_run) == 0

    rows = [f"{path},{index % 2}" for index, path in enumerate(paths.values())]
    table_path = write_file(tmp_path / "table.csv", "\n".join(["image_path,class_id", *rows]))
    (data_copy / "DF20-train_metadata.csv").unlink()  # It would take precedence over the inherited override.
    redirected = Dataset(data_copy, inherited_overrides={"train_table": str(table_path)})
    table = redirected.get_table("train")
    assert table["path"][0] in paths.values()
    found_paths = find_training_images(table["image_id"].tolist(), redirected, [untrusted_run])
    assert set(found_paths).isdisjoint(paths.values())
