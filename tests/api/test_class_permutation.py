"""No output depends on the order or the ids of a model's classes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fungiclef
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.class_index import Classes
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.models.heads import LinearHead
from fungiclef.scores import Scores
from support import create_model_and_dataset, create_scores, load_weights, run_command, write_file

NUM_CLASSES = 6
CLASS_IDS = np.arange(NUM_CLASSES)
ROTATED_ORDER = np.roll(np.arange(NUM_CLASSES), 1)


def permute_scores(scores, order, new_ids):
    """Move the class at index `order[i]` to index i, and give it the id `new_ids[i]`."""
    id_map = dict(zip(scores.class_ids[order].tolist(), new_ids.tolist(), strict=True))
    return replace(
        scores,
        logits=scores.logits[:, order],
        class_ids=new_ids,
        class_names=scores.class_names[order],
        class_counts=None if scores.class_counts is None else scores.class_counts[order],
        labels=None if scores.labels is None else np.array([id_map.get(label, -1) for label in scores.labels.tolist()]),
    )


def permute_run(source, destination, order, new_ids, poisonous_species=None):
    """Copy a run as if it had been trained on data with a different class order and different class ids."""
    shutil.copytree(source, destination)
    checkpoint = Checkpoint.load(destination)
    (model,) = checkpoint.models
    for module in model.network.modules():
        if isinstance(module, LinearHead):
            module.load_state_dict({name: tensor[order] for name, tensor in module.state_dict().items()})
    names = [model.classes.names[index] for index in order]
    counts = [model.classes.counts[index] for index in order]
    is_poisonous = None if poisonous_species is None else [name in poisonous_species for name in names]
    model.classes = Classes(new_ids.tolist(), names, counts, is_poisonous)
    model.reference["columns"] = torch.tensor(np.argsort(order), dtype=torch.int32)[model.reference["columns"]]
    checkpoint.save(destination / "model.safetensors")
    for path in destination.glob("*.npz"):
        permute_scores(Scores.load(path), order, new_ids).save(path)
    return destination


def drop_class_ids(table):
    return table.drop(columns=table.filter(like="class_id").columns)


def get_poisonous_species(predictor):
    return set(predictor.classes["species"][predictor.classes["poisonous"]])


def collect_outputs(runs, decision_path, data_directory, output_directory):
    """Run every command. Class ids are kept only where they are those of the data or of the decision."""
    first_run, second_run = runs
    image_paths = Dataset(data_directory).get_table("val")["path"][:6].tolist()
    outputs = {}

    predictor = fungiclef.load(*runs)
    outputs["predict"] = drop_class_ids(predictor.predict(image_paths, tta="centre"))
    outputs["classes"] = drop_class_ids(predictor.classes).sort_values("species", ignore_index=True)
    submission_path = output_directory / "infer.csv"
    run_command("infer", "--ckpt", *runs, "--data", data_directory, "--tta", "centre", "--out", submission_path)
    outputs["infer"] = pd.read_csv(submission_path)

    combined = fungiclef.ensemble(runs, weights=[2, 1], method="probabilities")
    outputs["ensemble"] = pd.DataFrame(combined.logits, columns=combined.class_names).sort_index(axis=1)
    options_by_name = {
        "winner": {"rules": "winner"},
        "entropy": {"rules": "entropy"},
        "fit": {"fit": runs, "data": data_directory},
        "decision": {"decision": decision_path},
    }
    for name, options in options_by_name.items():
        answers = fungiclef.decide(runs, **options)
        outputs[f"postprocess {name}"] = drop_class_ids(answers.table)
    pseudo_labels = answers.pseudo_labels()
    outputs["pseudo-labels"] = pseudo_labels.assign(class_id=pseudo_labels["class_id"].map(combined.species))

    export_directory = output_directory / "export"
    run_command("export", "--ckpt", second_run, first_run, "--decision", decision_path, "--out", export_directory)
    export = fungiclef.load(export_directory)
    outputs["export predict"] = export.predict(image_paths, tta="centre")
    outputs["export infer"] = export.submit(data_directory, output_directory / "export.csv", tta="centre").table
    reference_names = [np.array(model.classes.names)[model.reference["columns"]] for model in export.checkpoint.models]
    outputs["export reference bank"] = pd.DataFrame({"species": np.concatenate(reference_names)})

    outputs["evaluate"] = (
        pd.json_normalize(fungiclef.evaluate(first_run, second_run))
        .explode("interval")
        .drop(columns=["comparison.A", "comparison.B"])
    )
    outputs["runs"] = fungiclef.leaderboard(runs)[["score", "low", "high", "observations"]]
    report_directory = output_directory / "report"
    run_command("analyze-overlap", *runs, "--data", data_directory, "--out", report_directory)
    summary = json.loads((report_directory / "summary.json").read_text())
    outputs["analyze-overlap"] = pd.json_normalize(summary).select_dtypes("number")
    outputs["models.csv"] = pd.read_csv(report_directory / "models.csv").select_dtypes("number")
    return outputs


@pytest.fixture(scope="module")
def decision_path(trained_run_pair, data_directory, tmp_path_factory):
    """A fitted decision in which both models have a nonzero weight."""
    submission_path = tmp_path_factory.mktemp("decision") / "submission.csv"
    answers = fungiclef.decide(trained_run_pair, fit=trained_run_pair, data=data_directory, without=["weights"])
    answers.save(submission_path)
    return submission_path.with_suffix(".decision.json")


@pytest.fixture(scope="module")
def expected_outputs(trained_run_pair, decision_path, data_directory, tmp_path_factory):
    return collect_outputs(trained_run_pair, decision_path, data_directory, tmp_path_factory.mktemp("expected"))


@pytest.mark.parametrize("seed", [0, 1])
def test_permuting_classes_changes_no_output(
    seed, trained_run_pair, decision_path, expected_outputs, data_directory, tmp_path
):
    rng = np.random.default_rng(seed)
    runs = [
        permute_run(run, tmp_path / run.name, rng.permutation(NUM_CLASSES), rng.choice(8, NUM_CLASSES, replace=False))
        for run in trained_run_pair
    ]
    differences = []
    for name, actual in collect_outputs(runs, decision_path, data_directory, tmp_path).items():
        try:
            pd.testing.assert_frame_equal(actual, expected_outputs[name], atol=1e-3, obj=name)
        except AssertionError as error:
            differences.append(str(error))
    assert not differences, "\n".join(differences)


def test_model_init_from_export_copies_head_rows_by_name(trained_run_pair, data_directory, tmp_path):
    original_run = trained_run_pair[0]
    permuted_run = permute_run(original_run, tmp_path / "run", ROTATED_ORDER, CLASS_IDS)
    decision = fungiclef.decide(original_run).decision
    export_path = fungiclef.load(permuted_run, decision=decision).export(tmp_path / "export")
    model, _ = create_model_and_dataset(data_directory, f"model.init={export_path}")
    torch.testing.assert_close(model.network.head.weight, load_weights(original_run)["0.head.weight"])


def test_folds_and_their_poison_lists_are_joined_by_name():
    first = create_scores(np.eye(3), labels=range(3), class_names=list("abc"))
    second = permute_scores(replace(first, image_ids=np.array(list("xyz"))), np.array([2, 0, 1]), np.array([5, 0, 1]))
    joined = fungiclef.ensemble([first, replace(second, poisonous=second.class_names == "c")], folds=True)
    assert joined.class_ids[joined.logits.argmax(1)].tolist() == joined.labels.tolist() == [0, 1, 2] * 2
    assert joined.poisonous.tolist() == [False, False, True]


@pytest.mark.parametrize("first_poison_list", [None, np.array([True, False, False])])
def test_poison_lists_of_scores_and_decisions_are_merged(first_poison_list):
    first = replace(create_scores(np.eye(3), class_names=list("abc")), poisonous=first_poison_list)
    second = create_scores(np.eye(3)[:, ::-1], class_names=list("cba"), poisonous=[True, False, False])
    expected = [first_poison_list is not None, False, True]
    assert fungiclef.ensemble([first, second]).poisonous.tolist() == expected
    decision = fungiclef.decide([first, second]).decision
    assert decision.classes.poisonous == expected

    third = replace(first, poisonous=np.array([False, True, False]))
    merged_decision = fungiclef.decide([third, third], decision=decision).decision
    assert merged_decision.classes.poisonous == [expected[0], True, True]


def test_poison_lists_of_checkpoints_are_merged_unless_overridden(trained_run_pair, data_directory, tmp_path):
    names = Dataset(data_directory).classes.names
    first_run = trained_run_pair[0]
    second_run = permute_run(
        trained_run_pair[1], tmp_path / "second", ROTATED_ORDER, CLASS_IDS, poisonous_species=names[:1]
    )
    assert get_poisonous_species(fungiclef.load(first_run, second_run)) == {names[0]}
    assert get_poisonous_species(fungiclef.load(first_run, second_run, weights=[1, 0])) == {names[0]}

    scores = Scores.load(second_run / "test.npz")
    merging_decision = fungiclef.decide(replace(scores, poisonous=scores.class_names == names[1])).decision
    assert get_poisonous_species(fungiclef.load(second_run, decision=merging_decision)) == {names[0], names[1]}

    overriding_decision = fungiclef.decide(second_run, poison=write_file(tmp_path / "poison.txt", names[2])).decision
    export_path = fungiclef.load(second_run, decision=overriding_decision).export(tmp_path / "export")
    assert get_poisonous_species(fungiclef.load(export_path)) == {names[2]}


def test_poison_list_of_data_is_matched_by_name(trained_run_pair, data_copy, tmp_path):
    write_file(data_copy / "poison_status_list.csv", "class_id,poisonous\n0,1\n1,0\n2,0\n3,0\n4,0\n5,0\n")
    run = permute_run(trained_run_pair[0], tmp_path / "run", ROTATED_ORDER, CLASS_IDS)
    scores = fungiclef.decide(run, data=data_copy).scores
    assert scores.class_names[scores.poisonous].tolist() == Dataset(data_copy).classes.names[:1]


def test_classes_with_equal_names_are_scored_by_id():
    scores = create_scores(np.eye(3), class_names=["a", "a", "b"])
    ground_truth = pd.DataFrame({"observation_id": [0, 1, 2], "class_id": [0, 1, 2], "species": ["a", "a", "b"]})
    assert fungiclef.evaluate(scores, truth=ground_truth)["macro_f1"] == 1


def test_ground_truth_keyed_by_image_is_not_joined_on_observation_ids(tmp_path):
    scores = create_scores(np.eye(3), observation_ids=[1, 2, 0], image_ids=["0", "1", "2"])
    fungiclef.decide(scores).save(tmp_path / "submission.csv")
    labels_by_image = pd.DataFrame({"image_id": [0, 1, 2], "class_id": [0, 1, 2]})
    for source in (scores, tmp_path / "submission.csv"):
        with pytest.raises(UserError, match="observation_id"):
            fungiclef.evaluate(source, truth=labels_by_image)
    labels_by_observation = pd.DataFrame({"observation_id": [1, 2, 0], "class_id": [0, 1, 2]})
    assert fungiclef.evaluate(scores, truth=labels_by_observation)["macro_f1"] == 1
