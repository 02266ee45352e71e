"""The classification of new images uses the same open-set calibrator as postprocess.py."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fungiclef
from decision_support import NUM_CLASSES, simulate_probe_scores
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.competition.editions import get_edition
from fungiclef.competition.metrics import compute_auroc
from fungiclef.data.dataset import Dataset
from fungiclef.decision.fitting import FitSettings, fit_decision
from fungiclef.decision.logistic import PlattScaler
from fungiclef.decision.parts.companions import SameDaySmoothing
from fungiclef.inference import probabilities, reference
from fungiclef.inference.predict import PredictOptions
from fungiclef.inference.reference_fit import fit_validation_tensors
from fungiclef.scores import Scores
from support import CPU_RUNTIME, FIXTURE_DIRECTORY, create_noisy_logits, create_scores, create_tiny_model


def test_unknown_probability_ranks_by_prototype_distance_without_ties(monkeypatch):
    model = create_tiny_model(num_classes=NUM_CLASSES)
    model.reference = fit_validation_tensors(simulate_probe_scores(0, unknown_fraction=0.1))
    test = simulate_probe_scores(1, unknown_fraction=0.5)
    monkeypatch.setattr(probabilities, "predict_scores", lambda *args, **kwargs: test)
    table = pd.DataFrame({"image_id": test.image_ids})

    result = probabilities.predict_probabilities(Checkpoint.from_model(model), table, CPU_RUNTIME, PredictOptions())

    unknown = result.unknown_probabilities
    expected_auroc = compute_auroc(test.labels < 0, -test.closeness)
    assert compute_auroc(test.labels < 0, unknown) == pytest.approx(expected_auroc, abs=0.003)
    assert len(np.unique(unknown)) == len(unknown)
    assert 0.05 <= unknown.min() < unknown.max() <= 0.99


def test_stored_validation_sample_is_bounded_and_anonymous(monkeypatch):
    monkeypatch.setattr(reference, "MAX_VALIDATION_LOGITS", 100 * NUM_CLASSES)
    validation = simulate_probe_scores(0, unknown_fraction=0.1)
    paths = np.char.add("/home/user/", validation.image_ids)
    validation = replace(validation, image_ids=paths, observation_ids=paths, paths=paths)
    model = create_tiny_model(num_classes=NUM_CLASSES)
    model.reference = reference.encode_validation_sample(validation)

    sample = reference.load_validation_sample(Checkpoint.from_model(model).members[0])

    assert len(sample.logits) == 100
    assert sample.paths is None
    assert "user" not in "".join([*sample.image_ids, *sample.observation_ids])


def test_format_2_calibration_keeps_its_log_odds():
    model = Checkpoint.load(FIXTURE_DIRECTORY / "v2").models[0]
    stored = json.loads(model.reference["header"].numpy().tobytes())["calibration"]
    logits = create_noisy_logits(np.arange(5), len(model.classes), signal=3, seed=0)
    scores = create_scores(logits, class_ids=model.classes.ids)
    distances = np.linspace(0, 0.1, 5)
    log_odds = np.column_stack([scores.logits.max(1), distances, np.ones(5)]) @ stored["unseen_weights"]

    state = reference.load_calibration(model).policy.compute_logits(scores, distances)

    np.testing.assert_allclose(state.unknown_probability, expit(log_odds), rtol=1e-4)


def test_checkpoint_without_calibration_is_calibrated_on_validation_scores_of_run(
    trained_run, data_directory, tmp_path
):
    checkpoint = Checkpoint.load(trained_run)
    del checkpoint.models[0].reference["validation"]
    del checkpoint.models[0].reference["calibration"]
    checkpoint.save(tmp_path / "model.safetensors")
    shutil.copy(trained_run / "val.npz", tmp_path)
    paths = Dataset(data_directory).get_table("test")["path"][:4].tolist()
    pd.testing.assert_frame_equal(fungiclef.load(tmp_path).predict(paths), fungiclef.load(trained_run).predict(paths))


def test_predict_ignores_companions_part(trained_run, data_directory):
    decision = fit_decision([Scores.load(trained_run / "val.npz")], FitSettings())
    decision.policy.parts.insert(1, SameDaySmoothing(same_species=PlattScaler(slope=0, intercept=5)))
    predictor = fungiclef.load(trained_run, decision=decision)
    paths = Dataset(data_directory).get_table("val").drop_duplicates("label")["path"].tolist()
    metadata = {"date": "2021-10-02"}

    batched = predictor.predict(paths, metadata=metadata)
    separate = pd.concat([predictor.predict(path, metadata=metadata) for path in paths], ignore_index=True)

    pd.testing.assert_frame_equal(batched, separate, atol=0.02)
    # Control: in a submission, the part gives all observations of one day the same prediction.
    scores = predictor.score(data_directory, "val", tta="centre")
    same_day = replace(scores, metadata={"date": np.full(len(scores.logits), "20211002")})
    assert len(np.unique(decision.predict(same_day, get_edition(None)).predictions)) == 1
