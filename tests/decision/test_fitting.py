from dataclasses import replace

import numpy as np
import pytest

from decision_support import (
    NUM_CLASSES,
    evaluate_macro_f1,
    fit_without_estimate,
    predict_class_ids,
    sample_labels,
    simulate_probe_scores,
    simulate_scores,
)
from fungiclef.decision import sampling
from fungiclef.decision.ensemble import combine_scores
from fungiclef.decision.fitting import (
    FitSettings,
    fit_decision,
    fit_ensemble_weights,
    fit_out_of_fold,
    transfer_decision,
)
from fungiclef.decision.significance import assign_group_folds
from fungiclef.errors import UserError
from fungiclef.provenance import ModelIdentity


def test_ensemble_weights_undo_logit_scale_and_drop_uninformative_model():
    labels = sample_labels(0)
    members = [
        simulate_scores(labels, signal=2, seed=1),
        simulate_scores(labels, signal=2, seed=2, logit_scale=10),
        simulate_scores(labels, signal=0, seed=3, logit_scale=100),
    ]
    decision = fit_decision(members, FitSettings())
    assert decision.weights[0] / decision.weights[1] == pytest.approx(10, rel=0.2)
    assert decision.weights[2] == 0
    assert "model 3 off" in decision.notes[0]


def test_local_estimate_matches_score_on_unseen_data(fitted_decision, unseen_scores):
    assert evaluate_macro_f1(fitted_decision, unseen_scores) == pytest.approx(fitted_decision.local.score, abs=0.03)
    assert fitted_decision.local.unknown_auroc > 0.8


def test_fitted_rejection_beats_fixed_fraction(fitted_decision, unseen_scores):
    baseline = fit_without_estimate(unseen_scores, disabled_parts=["unknown"])
    assert evaluate_macro_f1(fitted_decision, unseen_scores) > evaluate_macro_f1(baseline, unseen_scores) + 0.02


def test_out_of_fold_predictions_are_independent_of_their_labels():
    labels = sample_labels(0, 300, unknown_fraction=0.2)
    is_in_fold = assign_group_folds(np.arange(300)) == 0
    clean_scores = simulate_scores(labels, signal=2, seed=1)
    corrupted_scores = replace(clean_scores, labels=np.where(is_in_fold, -1, labels))

    _, clean = fit_out_of_fold([clean_scores], FitSettings("track1"))
    _, corrupted = fit_out_of_fold([corrupted_scores], FitSettings("track1"))

    is_equal = clean.predictions == corrupted.predictions
    assert is_equal[is_in_fold].all()
    assert not is_equal.all()


def test_notes_start_with_part_names(fitted_decision):
    names = [note.split(":")[0] for note in fitted_decision.notes]
    assert names == ["pooling", "count", "tail", "priors", "unknown", "expected"]


def test_invalid_part_name_error_lists_valid_names(unseen_scores):
    valid_names = "weights, pooling, count, companions, tail, priors, unknown, expected"
    with pytest.raises(UserError, match=f"--without prior.*{valid_names}"):
        fit_decision([unseen_scores], FitSettings(disabled_parts=["prior"]))


def test_reject_fraction_applies_if_validation_is_too_small(unseen_scores):
    validation = simulate_scores(sample_labels(0, 5), signal=2, seed=1)
    decision = fit_decision([validation], FitSettings(reject_fraction=0.3))
    assert decision.policy is None
    assert np.mean(predict_class_ids(decision, unseen_scores) == -1) == pytest.approx(0.3)


@pytest.mark.parametrize("origin", [{"edition": "kaggle"}, {"edition": "plain", "open_set": False}])
def test_closed_set_local_estimate_ignores_withheld_classes(origin):
    validation = simulate_probe_scores(0, unknown_fraction=0.3, row_count=300, **origin)
    known_only = validation.take(np.flatnonzero(validation.labels >= 0))
    estimate = fit_decision([validation], FitSettings()).local
    assert estimate == fit_decision([known_only], FitSettings()).local
    assert estimate.unknown_auroc is None


def test_transfer_adapts_to_rescaled_logits_and_newly_learned_class():
    class_counts = np.full(NUM_CLASSES, 30)

    def create_first_round_scores(labels, seed):
        """Return the scores of a model from which class 0 was withheld."""
        counts = np.where(np.arange(NUM_CLASSES) == 0, 0, class_counts)
        scores = simulate_scores(np.where(labels == 0, -1, labels), signal=4, seed=seed, class_counts=counts)
        scores.logits[:, 0] = -5
        return scores

    validation = create_first_round_scores(sample_labels(0, unknown_fraction=0.15), seed=1)
    decision = fit_decision([validation], FitSettings())
    labels = sample_labels(1, unknown_fraction=0.15)
    final = simulate_scores(labels, signal=4, seed=2, logit_scale=0.3, class_counts=class_counts)
    final.logits[labels == 0] -= 0.5  # a class that is learned last gets low logits

    transferred = transfer_decision(decision, [create_first_round_scores(labels, seed=2)], [final])

    assert np.mean(predict_class_ids(decision, final) == -1) > 0.9
    predictions = predict_class_ids(transferred, final)
    assert np.mean(predictions[labels < 0] == -1) > 0.6
    assert np.mean(predictions[labels == 0] == 0) > 0.8
    assert evaluate_macro_f1(transferred, final) > 0.88


@pytest.mark.parametrize(("signal", "is_added"), [(0.1, False), (3, True)])
def test_model_with_small_validation_set_is_added_only_if_significant(signal, is_added):
    labels = sample_labels(0, unknown_fraction=0.2)
    test_labels = sample_labels(1, unknown_fraction=0.2)
    base_validation = simulate_scores(labels, signal=2, seed=1)
    base_test = simulate_scores(test_labels, signal=2, seed=3)
    small_validation = simulate_scores(labels, signal, seed=2, logit_scale=5).take(np.arange(150))
    small_validation = replace(small_validation, labels=np.where(labels[:150] == 3, -1, labels[:150]))
    tests = [simulate_scores(test_labels, signal, seed=4, logit_scale=5), base_test]

    decision = fit_decision([small_validation, base_validation], FitSettings(), tests)

    assert decision.local.observations == 900
    assert (decision.weights[0] > 0) == is_added
    macro_f1 = evaluate_macro_f1(decision, combine_scores(tests, decision.weights))
    if is_added:
        assert macro_f1 > 0.75
    else:
        assert macro_f1 == evaluate_macro_f1(fit_without_estimate(base_validation, base_test), base_test)


def test_model_is_not_evaluated_on_classes_learned_after_validation():
    labels = sample_labels(0)
    baseline = simulate_scores(labels, signal=2, seed=1)
    origin = {"model": ModelIdentity("tuned", id="1").to_dict()}
    tuned = simulate_scores(np.where(labels < 3, -1, labels), signal=2, seed=2, origin=origin)
    tuned.logits[:, :3] = -20
    assert fit_ensemble_weights([baseline, tuned])[1] == pytest.approx(0.5, abs=0.1)
    # Without a model id, nothing shows that the model learned those classes later.
    assert fit_ensemble_weights([baseline, replace(tuned, origin={})])[1] < 0.1


def test_conflicting_validation_labels_are_rejected():
    members = [simulate_scores(sample_labels(seed), signal=2, seed=1) for seed in (0, 1)]
    with pytest.raises(UserError, match=r"labels.*\d\.jpg"):
        fit_ensemble_weights(members)


def test_large_validation_files_are_sampled_and_read_once(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_VALIDATION_OBSERVATIONS", 200)
    read_indices = []

    class RecordingList(list):
        def __getitem__(self, index):
            read_indices.append(index)
            return super().__getitem__(index)

    members = RecordingList(simulate_scores(sample_labels(0), signal=2, seed=seed) for seed in (1, 2))
    decision = fit_decision(members, FitSettings("track1"))
    assert read_indices == [0, 1]
    assert 150 < decision.local.observations < 250
