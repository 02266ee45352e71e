from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.class_index import UNKNOWN
from fungiclef.data.image_io import get_header_error
from fungiclef.decision.fitting import FitSettings, fit_decision
from fungiclef.errors import UserError
from fungiclef.inference.classify import classify_images
from fungiclef.inference.classify_output import format_classification
from fungiclef.inference.image_table import create_image_table
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.inference.probabilities import cap_probabilities, predict_probabilities
from fungiclef.inference.reference_fit import fit_reference
from fungiclef.scores import Scores
from inference_support import classify_source, replace_model_fields, save_white_image
from support import CPU_RUNTIME, write_file


@pytest.fixture(scope="module")
def image_path(validation_table):
    return validation_table["path"][0]


@pytest.fixture(scope="module")
def validation_scores(checkpoint, validation_table):
    return predict_scores(checkpoint.members, validation_table, CPU_RUNTIME)


def test_cap_preserves_the_order_and_the_sum():
    probabilities = np.array([[0.001, 0.997, 0.002], [0.5, 0.3, 0.2]])
    cap_probabilities(probabilities, 0.8)
    assert probabilities.sum(1) == pytest.approx(1)
    assert probabilities[0, 1] == pytest.approx(0.8)
    assert probabilities[0, 2] > probabilities[0, 0]
    assert probabilities[1] == pytest.approx([0.5, 0.3, 0.2])


def test_out_of_distribution_images_are_unknown(checkpoint, tmp_path):
    portrait = Image.new("RGB", (200, 240), (30, 40, 110))
    ImageDraw.Draw(portrait).ellipse((50, 30, 150, 170), (230, 180, 150))
    ImageDraw.Draw(portrait).rectangle((20, 170, 180, 240), (10, 10, 10))
    portrait.save(tmp_path / "portrait.jpg")
    Image.fromarray(np.random.default_rng(7).integers(0, 256, (300, 300, 3), np.uint8)).save(tmp_path / "noise.png")
    save_white_image(tmp_path / "white.jpg")

    result = classify_source(checkpoint, tmp_path)
    assert all(prediction.is_outlier for prediction in result.predictions)
    assert result.table["class_id"].tolist() == [UNKNOWN] * 3
    assert (result.table["note"] != "").all()
    assert result.table["taxon"].tolist() == [""] * 3
    assert result.table["probability"].between(0.5, 0.99).all()
    assert result.table["species_2"].str.contains("Synthetica").all()


def test_known_species_are_predicted_with_bounded_probabilities(checkpoint, validation_table, validation_scores):
    source = validation_table.drop(columns=["image_id", "poisonous"], errors="ignore")
    result = classify_source(checkpoint, source, top_k=6)
    table = result.table
    observations = validation_scores.observations
    expected_ids = validation_scores.class_ids[observations.mean_pool(validation_scores.logits).argmax(1)]

    assert table["observation_id"].tolist() == observations.ids.tolist()
    assert [prediction.candidates[0].class_id for prediction in result.predictions] == expected_ids.tolist()
    assert (table["class_id"] == expected_ids).mean() > 0.9
    assert table["photos"].sum() == len(validation_table)
    assert table["probability"].max() < 0.95
    probabilities = table[table["class_id"] != UNKNOWN].filter(regex="^(unknown_)?probability")
    assert probabilities.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-4)


def test_poisonous_candidate_is_listed_beyond_top_k(checkpoint, model, image_path):
    second = classify_source(checkpoint, image_path).predictions[0].candidates[1]
    classes = replace(model.classes, poisonous=[class_id == second.class_id for class_id in model.classes.ids])
    result = classify_source(replace_model_fields(checkpoint, classes=classes), image_path, top_k=1)
    assert result.table["poisonous_candidates"][0] == second.species
    assert result.table["poisonous_probability"][0] == second.probability
    assert f"{second.species} (POISONOUS)" in format_classification(result)


def test_unreadable_images_keep_their_rows(checkpoint, image_path, tmp_path):
    unreadable_paths = [write_file(tmp_path / "text.jpg", "not an image"), tmp_path / "absent.jpg"]
    table = classify_source(checkpoint, [*unreadable_paths, image_path]).table
    assert table["photos"].tolist() == [0, 0, 1]
    assert table["probability"].isna().tolist() == [True, True, False]
    for row, path in enumerate(unreadable_paths):
        assert get_header_error(str(path)) in table["note"][row]
    with pytest.raises(UserError, match=r"text\.jpg.*absent\.jpg"):
        classify_source(checkpoint, unreadable_paths)


@pytest.mark.parametrize("has_reference_bank", [False, True])
def test_uncalibrated_model_predicts_and_adds_a_note(has_reference_bank, checkpoint, train_table, image_path):
    uncalibrated = replace_model_fields(checkpoint, reference={})
    if has_reference_bank:
        fit_reference(uncalibrated.members[0], train_table, None, CPU_RUNTIME)
    probabilities = predict_probabilities(uncalibrated, create_image_table(image_path), CPU_RUNTIME, PredictOptions())
    assert not probabilities.is_calibrated

    result = classify_source(uncalibrated, image_path)
    assert result.table["species"][0] == classify_source(checkpoint, image_path).predictions[0].candidates[0].species
    assert result.table["probability"][0] < 0.91
    assert len(result.notes) == (1 if has_reference_bank else 2)
    assert result.notes[0] in format_classification(result)


def test_ensemble_of_identical_members_equals_one_member(checkpoint, validation_table):
    single = classify_source(checkpoint, validation_table["path"][:5])
    ensemble = classify_source(Checkpoint(checkpoint.members * 2), validation_table["path"][:5])
    pd.testing.assert_frame_equal(single.table, ensemble.table, atol=1e-5)


def test_fitted_decision_supplies_the_probabilities_within_the_same_bounds(
    checkpoint, trained_run, validation_table, validation_scores, tmp_path
):
    decision = fit_decision([Scores.load(trained_run / "val.npz")], FitSettings())
    export = Checkpoint(checkpoint.members, decision)
    result = classify_images(export, validation_table, CPU_RUNTIME, PredictOptions())
    expected = decision.predict_proba(validation_scores)

    top_indices = [prediction.candidates[0].class_index for prediction in result.predictions]
    assert top_indices == expected[:, :-1].argmax(1).tolist()
    assert (result.table["unknown_probability"] >= np.clip(expected[:, -1], 0.05, 0.99) - 1e-6).all()
    assert classify_source(export, save_white_image(tmp_path / "white.jpg")).table["class_id"].tolist() == [UNKNOWN]


def test_out_of_vocabulary_metadata_adds_a_note(checkpoint, image_path):
    table = create_image_table(image_path, metadata={"habitat": "moon"})
    note = classify_images(checkpoint, table, CPU_RUNTIME, PredictOptions()).notes[0]
    assert "habitat" in note
    assert "moon" in note


def test_training_image_is_most_similar_to_itself(checkpoint, model, train_table):
    result = classify_source(checkpoint, train_table["path"][0])
    class_index = model.classes.ids.index(train_table["label"][0])
    bank_indices = result.bank.rank_class_images(result.predictions[0].vectors, class_index)
    assert result.bank.image_ids[bank_indices[0]] == train_table["image_id"][0]
