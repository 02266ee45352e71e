"""The accuracies of the ensembles of model subsets."""

import shlex

import pandas as pd
import pytest

from fungiclef.decision.ensemble import combine_collection
from fungiclef.reports import ensemble_selection
from fungiclef.scores import Scores, ScoresCollection
from reports_support import LABELS, NUM_IMAGES, run_report, write_scores_files
from support import run_command

pytestmark = pytest.mark.usefixtures("stub_recommendation")


def compute_accuracy(scores):
    return (scores.logits.argmax(1) == LABELS).mean()


def test_subset_accuracies_equal_those_of_ensemble_command(tmp_path):
    summary = run_report(write_scores_files(tmp_path), tmp_path / "out")

    table = pd.read_csv(tmp_path / "out" / "ensembles.csv")
    assert len(table) == 2**4 - 1
    assert table["only_these_right"].sum() == NUM_IMAGES - summary["overlap_counts"][0]
    for row in table.to_dict("records"):
        members = ScoresCollection([tmp_path / f"{name}.npz" for name in row["models"].split(" + ")])
        for method in ("vote", "probabilities"):
            assert row[method] == pytest.approx(compute_accuracy(combine_collection(members, method=method)), abs=1e-5)

    best_pair = summary["best_ensembles"][1]
    assert best_pair["models"] == "m1 + m2"
    run_command("ensemble", *shlex.split(best_pair["command"])[2:-1], tmp_path / "best.npz")
    expected_accuracy = (best_pair["choosing_half"] + best_pair["scoring_half"]) / 2
    assert compute_accuracy(Scores.load(tmp_path / "best.npz")) == pytest.approx(expected_accuracy)


def test_many_models_use_forward_selection(tmp_path, monkeypatch):
    monkeypatch.setattr(ensemble_selection, "MAX_MODELS_FOR_EXHAUSTIVE_SEARCH", 3)
    summary = run_report(write_scores_files(tmp_path, signals=(0, 2, 0, 2, 0, 2)), tmp_path / "out")
    assert [row["size"] for row in summary["best_ensembles"]] == [1, 2, 3, 4, 5, 6]
    assert summary["best_ensembles"][2]["models"] == "m1 + m3 + m5"
    assert len(pd.read_csv(tmp_path / "out" / "ensembles.csv")) < 2**6 - 1
