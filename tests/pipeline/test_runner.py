import logging
import shlex
import shutil

import pandas as pd
import pytest

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.pipeline.stages import StageExecutor
from support import TINY_OVERRIDES, get_warnings, infer_scores, read_predictions, run_command, write_file

ONE_MODEL_RECIPE = "models: [{config: demo_convnext}]"
ONE_EPOCH_OVERRIDES = (*TINY_OVERRIDES, "train.epochs=1")


def get_modification_times(directory, pattern):
    return {path: path.stat().st_mtime_ns for path in directory.glob(pattern)}


def count_unknown_predictions(submission_path):
    return list(read_predictions(submission_path).values()).count("-1")


def test_changed_decision_option_retrains_nothing(data_directory, tmp_path):
    recipe = write_file(tmp_path / "recipe.yaml", f"{ONE_MODEL_RECIPE}\nseeds: [0, 1]\ndecision: winner")
    output_directory = tmp_path / "out"
    arguments = ("run", data_directory, "--recipe", recipe, "--out", output_directory, *TINY_OVERRIDES)
    weights_and_scores = "runs/*/*.[ns]*[zs]"  # .npz and .safetensors
    run_command(*arguments)
    modification_times = get_modification_times(output_directory, weights_and_scores)
    assert len(modification_times) == 6

    run_command(*arguments, "recipe.postprocess.reject_share=0.5")
    assert get_modification_times(output_directory, weights_and_scores) == modification_times
    assert count_unknown_predictions(output_directory / "submission.1.csv") < 3
    assert count_unknown_predictions(output_directory / "submission.csv") > 10
    infer_scores(output_directory, data_directory, tmp_path / "repeated.csv")
    assert read_predictions(tmp_path / "repeated.csv") == read_predictions(output_directory / "submission.csv")


def test_recipe_without_test_table_warns_and_logs_repeatable_commands(data_copy, tmp_path, caplog):
    (data_copy / "FungiCLEF2022_test_metadata.csv").unlink()
    recipe = write_file(tmp_path / "recipe.yaml", ONE_MODEL_RECIPE)
    run_command("run", data_copy, "--recipe", recipe, "--out", tmp_path / "out", *ONE_EPOCH_OVERRIDES, "--verbose")
    assert "val table" in get_warnings(caplog)[-1]

    command_records = [record for record in caplog.records if record.getMessage().startswith("$ ")]
    assert [record.levelno for record in command_records] == [logging.DEBUG] * 5
    submission_path = tmp_path / "out" / "submission.csv"
    expected = submission_path.read_bytes()
    submission_path.unlink()
    postprocess_command = shlex.split(command_records[2].getMessage())
    arguments_start = next(index for index, text in enumerate(postprocess_command) if text.endswith("test.npz"))
    run_command("postprocess", *postprocess_command[arguments_start:])
    assert submission_path.read_bytes() == expected


def test_stage_reruns_if_and_only_if_its_inputs_changed(data_copy, tmp_path, monkeypatch):
    recipe = write_file(tmp_path / "recipe.yaml", ONE_MODEL_RECIPE)
    execute_stage = StageExecutor._execute_stage

    def list_executed_stages(data_directory, output_directory):
        commands = []

        def record_stage(executor, stage):
            checkpoints = get_modification_times(output_directory, "runs/*/model.safetensors")
            execute_stage(executor, stage)
            # The train stage always runs, and returns at once for a finished run.
            has_trained = get_modification_times(output_directory, "runs/*/model.safetensors") != checkpoints
            if stage.command != "train" or has_trained:
                commands.append(stage.command)

        monkeypatch.setattr(StageExecutor, "_execute_stage", record_stage)
        fungiclef.run_recipe(recipe, data=data_directory, out=output_directory, overrides=ONE_EPOCH_OVERRIDES)
        return commands

    poison_list = "class_id,poisonous\n0,1\n1,0\n2,0\n3,0\n4,0\n5,0\n"
    write_file(data_copy / "poison_status_list.csv", poison_list)
    all_stages = ["train", "infer", "postprocess", "export", "analyze-overlap"]
    assert list_executed_stages(data_copy, tmp_path / "out") == all_stages

    data_directory = shutil.copytree(data_copy, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(data_copy)
    output_directory = (tmp_path / "out").rename(tmp_path / "moved-out")
    assert list_executed_stages(data_directory, output_directory) == []

    write_file(data_directory / "poison_status_list.csv", poison_list.replace("1,0", "1,1"))
    assert list_executed_stages(data_directory, output_directory) == ["postprocess", "export", "analyze-overlap"]
    assert fungiclef.load(output_directory).classes["poisonous"].tolist() == [True, True, False, False, False, False]

    test_table_path = data_directory / "FungiCLEF2022_test_metadata.csv"
    pd.read_csv(test_table_path)[1:].to_csv(test_table_path, index=False)
    assert list_executed_stages(data_directory, output_directory)[:2] == ["infer", "postprocess"]

    image_path = min((data_directory / "DF20").iterdir())
    content = bytearray(image_path.read_bytes())
    content[-9] ^= 1
    image_path.write_bytes(content)
    assert list_executed_stages(data_directory, output_directory)[0] == "train"


def test_model_with_zero_weight_gets_no_second_round(data_directory, tmp_path, caplog):
    recipe_text = """
    models:
      - {config: demo_convnext, set: [train.epochs=6]}
      - {config: demo_convnext, name: untrained, set: [train.lr=1e-9, train.epochs=1]}
    second_round: {set: [train.epochs=1]}
    """
    recipe = write_file(tmp_path / "recipe.yaml", recipe_text)
    output_directory = tmp_path / "out"
    result = fungiclef.run_recipe(recipe, data=data_directory, out=output_directory, overrides=["data.image_size=32"])
    second_round_names = [path.name.rpartition("-")[0] for path in output_directory.glob("runs/*round2*")]
    assert second_round_names == ["demo_convnext-round2"]
    assert caplog.text.count("Edition 2022") == 1  # the data is checked once

    (member,) = fungiclef.load(output_directory).checkpoint.members
    assert "round2" in member.identity.name
    infer_scores(output_directory, data_directory, tmp_path / "repeated.csv")
    assert (tmp_path / "repeated.csv").read_bytes() == result.submission.read_bytes()


@pytest.mark.parametrize(
    "overrides", [[], ["probe.heads=[prototypes]", "data.train_on_val=true"], ["recipe.cv=true", "data.folds=2"]]
)
def test_one_image_per_class_and_one_test_image_give_a_submission(overrides, data_directory, tmp_path):
    table = Dataset(data_directory).get_table("train").drop_duplicates("label")
    image_paths = dict(zip("train/" + table["name"], table["path"], strict=True))
    image_paths["test"] = min((data_directory / "DF21").iterdir())
    small_data = tmp_path / "data"
    for subdirectory, path in image_paths.items():
        (small_data / subdirectory).mkdir(parents=True)
        shutil.copy(path, small_data / subdirectory)

    recipe = write_file(tmp_path / "recipe.yaml", f"{ONE_MODEL_RECIPE}\nsecond_round: {{}}")
    result = fungiclef.run_recipe(
        recipe, data=small_data, out=tmp_path / "out", overrides=[*TINY_OVERRIDES, *overrides]
    )
    assert len(read_predictions(result.submission)) == 1
    fungiclef.load(result.export).submit(small_data, tmp_path / "repeated.csv")
    assert (tmp_path / "repeated.csv").read_bytes() == result.submission.read_bytes()


def test_models_with_different_data_are_rejected(data_directory, tmp_path):
    recipe_text = """
    models:
      - {config: demo_convnext, name: a, set: [data.overrides.train_table=a.csv]}
      - {config: demo_convnext, name: b, set: [data.overrides.train_table=b.csv]}
    """
    recipe = write_file(tmp_path / "recipe.yaml", recipe_text)
    with pytest.raises(UserError, match=r"data\.overrides"):
        fungiclef.run_recipe(recipe, data=data_directory, out=tmp_path / "out")
