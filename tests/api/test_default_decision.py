"""postprocess.py and infer.py fit the same decision by default."""

import shutil

import numpy as np
import pytest

import fungiclef
from decision_support import simulate_probe_scores
from fungiclef.decision.decision import Decision
from fungiclef.provenance import ModelIdentity
from support import read_predictions, run_command


def write_run(directory, test_unknown_fraction, **origin):
    simulate_probe_scores(0, 0.1, split="val", **origin).save(directory / "val.npz")
    simulate_probe_scores(1, test_unknown_fraction, split="test", **origin).save(directory / "test.npz")


def compute_rejected_fraction(answers):
    return np.mean(answers.table["class_id"] == -1)


@pytest.mark.parametrize(("unknown_fraction", "tolerance"), [(0, 0.004), (0.5, 0.06)])
def test_default_decision_rejects_unknown_fraction_of_table(unknown_fraction, tolerance, tmp_path):
    write_run(tmp_path, unknown_fraction)
    assert compute_rejected_fraction(fungiclef.decide(tmp_path)) == pytest.approx(unknown_fraction, abs=tolerance)


def test_winner_rules_apply_on_request(tmp_path):
    write_run(tmp_path, 0.5)
    assert compute_rejected_fraction(fungiclef.decide(tmp_path, rules="winner", hard_tail=[])) == 0.025
    assert fungiclef.decide(tmp_path, threshold=2).decision.policy is None


def test_winner_rules_apply_without_matching_validation_scores(tmp_path):
    write_run(tmp_path, 0.5)
    simulate_probe_scores(0, 0.1, model=ModelIdentity("other", id="2").to_dict()).save(tmp_path / "val.npz")
    assert fungiclef.decide(tmp_path).decision.policy is None


@pytest.mark.parametrize("options", [{}, {"metric": "track4"}, {"reject_share": 0.3}, {"rules": "entropy"}])
def test_closed_set_has_no_unknown_predictions(options, tmp_path):
    write_run(tmp_path, 0, edition="plain", open_set=False)
    assert compute_rejected_fraction(fungiclef.decide(tmp_path, **options)) == 0


def test_run_copy_export_and_postprocess_give_same_submission(trained_run_pair, data_directory, tmp_path):
    run = trained_run_pair[0]
    copy_path = shutil.copy(run / "model.safetensors", tmp_path / "copy.safetensors")
    export_path = fungiclef.load(run).export(tmp_path / "export")
    expected_policy = fungiclef.decide(run, fit=run, out=tmp_path / "expected.csv").decision.policy
    assert expected_policy is not None
    assert Decision.load(run / "test.decision.json").policy == expected_policy

    for checkpoint in (copy_path, export_path):
        answers = fungiclef.load(checkpoint).submit(data_directory, tmp_path / "actual.csv", tta="centre")
        assert answers.decision.policy == expected_policy
        assert read_predictions(tmp_path / "actual.csv") == read_predictions(tmp_path / "expected.csv")


@pytest.mark.parametrize(("weights", "expected_weights"), [(None, [0.5, 0.5]), ([3, 1], [0.75, 0.25])])
def test_ensemble_fits_same_decision_in_infer_and_postprocess(
    weights, expected_weights, trained_run_pair, data_directory, tmp_path
):
    predictor = fungiclef.load(*trained_run_pair, weights=weights)
    decision = predictor.submit(data_directory, tmp_path / "infer.csv", tta="centre").decision
    run_command("postprocess", tmp_path / "infer.npz", "--out", tmp_path / "postprocess.csv")
    assert decision.policy is not None
    assert decision.weights == pytest.approx(expected_weights)
    assert read_predictions(tmp_path / "infer.csv") == read_predictions(tmp_path / "postprocess.csv")


def test_stored_rule_decision_is_not_replaced_by_fitted_one(trained_run, data_directory, tmp_path):
    options = "--tta", "centre", "--rules", "winner", "--out", tmp_path / "a.csv"
    run_command("infer", "--ckpt", trained_run, "--data", data_directory, *options)
    export_path = fungiclef.load(trained_run, decision=tmp_path / "a.decision.json").export(tmp_path / "export")
    answers = fungiclef.load(export_path).submit(data_directory, tmp_path / "b.csv", tta="centre")
    assert answers.decision.policy is None
    assert read_predictions(tmp_path / "a.csv") == read_predictions(tmp_path / "b.csv")
