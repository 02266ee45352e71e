import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fungiclef.decision.ensemble import combine_scores, normalize_weights
from fungiclef.errors import UserError
from fungiclef.scores import Scores
from support import create_scores, read_predictions, run_command, run_process, save_scores


@given(st.integers(0, 2**32), st.integers(1, 4), st.sampled_from(["logits", "probabilities"]))
def test_combine_scores_is_weighted_mean_for_any_image_and_class_order(seed, model_count, method):
    rng = np.random.default_rng(seed)
    image_count = rng.integers(1, 9)
    logits = rng.normal(0, 4, (model_count, image_count, 5))
    weights = rng.dirichlet(np.ones(model_count))
    members = [create_scores(logits[0])]
    for member_logits in logits[1:]:
        class_order = rng.permutation(5)
        member = create_scores(member_logits[:, class_order], class_ids=class_order)
        members.append(member.take(rng.permutation(image_count)))

    actual = combine_scores(members, weights, method).logits

    if method == "logits":
        np.testing.assert_allclose(actual, np.tensordot(weights, logits, 1), atol=1e-5)
    else:
        np.testing.assert_allclose(np.exp(actual), np.tensordot(weights, softmax(logits, 2), 1), atol=1e-5)


@pytest.mark.parametrize(("weights", "expected"), [([1 / 3] * 3, [0, 1]), ([0.2, 0.2, 0.6], [1, 2])])
def test_vote_is_weighted_majority_with_ties_broken_by_probability(weights, expected):
    members = [
        create_scores([[0.1, 0, 0], [1, 0, 0]]),
        create_scores([[0.1, 0, 0], [0, 3, 0]]),
        create_scores([[0, 9, 0], [0, 0, 2]]),
    ]
    assert combine_scores(members, weights, "vote").logits.argmax(1).tolist() == expected


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [np.inf, 1], [np.nan, 1]])
def test_normalize_weights_rejects_invalid_values(weights):
    with pytest.raises(UserError, match="weights"):
        normalize_weights(weights, 2)


@pytest.mark.parametrize(
    ("fields", "offending_value"),
    [
        ({"image_ids": np.array(["0.jpg", "1.jpg", "extra.jpg"])}, "extra.jpg"),
        ({"class_ids": np.array([0, 1, 7]), "class_names": None}, "7"),
        ({"observation_ids": np.array(["0", "0", "1"])}, "observation_ids"),
        ({"class_names": np.array(["a", "b", "Russula"])}, "Russula"),
        ({"logits": np.full((3, 3), np.nan, np.float32)}, "NaN"),
    ],
)
def test_ensemble_command_rejects_incompatible_files(fields, offending_value, tmp_path):
    scores = create_scores(np.eye(3), class_names=list("abc"))
    first_path = save_scores(scores, tmp_path / "a.npz")
    second_path = save_scores(replace(scores, **fields), tmp_path / "b.npz")
    with pytest.raises(UserError, match=r"b\.npz") as error:
        run_command("ensemble", first_path, second_path, "--out", tmp_path / "out.npz")
    assert offending_value in str(error.value).replace(str(tmp_path), "")
    assert not (tmp_path / "out.npz").exists()


def test_external_scores_need_only_four_arrays(tmp_path):
    ids = {"image_ids": ["a", "b", "c"], "observation_ids": ["7", "7", "8"], "class_ids": [10, 20]}
    np.savez_compressed(tmp_path / "a.npz", logits=np.float16([[3, 0], [0, 1], [0, 2]]), **ids)
    np.savez(tmp_path / "b.npz", logits=np.zeros((3, 2)), **ids)

    run_command("ensemble", tmp_path / "a.npz", tmp_path / "b.npz", "--weights", 3, 1, "--out", tmp_path / "c.npz")
    run_command("postprocess", tmp_path / "c.npz", "--out", tmp_path / "submission.csv")

    assert Scores.load(tmp_path / "c.npz").logits[0].tolist() == [2.25, 0]
    assert read_predictions(tmp_path / "submission.csv") == {"7": "10", "8": "20"}


def test_module_imports_no_heavy_dependency():
    script = "import sys, fungiclef.decision.ensemble; print(*{'pandas', 'scipy', 'torch'} & sys.modules.keys())"
    process = run_process(sys.executable, "-c", script)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == []
