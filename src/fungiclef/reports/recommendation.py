"""Which models to submit, the ensemble's gain in the competition metric, and the commands that write the submission.

The predictions come from the code that postprocess.py runs. They are out-of-fold: each observation is predicted with
models and a decision that were selected on other observations, so the scores have no selection bias.
"""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.competition.editions import Edition, get_edition_from_origin
from fungiclef.competition.metrics import compute_bootstrap_interval, compute_metric, is_cost
from fungiclef.data.dataset import Dataset
from fungiclef.decision.decision import Decision
from fungiclef.decision.engine import MIN_TABLE_SIZE
from fungiclef.decision.ensemble import combine_scores, normalize_weights
from fungiclef.decision.fitting import fit_out_of_fold
from fungiclef.decision.local_score import create_local_metric, get_targets_and_groups
from fungiclef.decision.matching import resolve_edition
from fungiclef.decision.parts.base import FitSettings
from fungiclef.decision.sampling import ValidationSampler, sample_test_scores
from fungiclef.decision.significance import assign_group_folds
from fungiclef.errors import format_items
from fungiclef.reports.model_comparison import ModelComparison
from fungiclef.scores import TEST_SCORES_FILE, VALIDATION_SCORES_FILE, Scores

# In observations x classes x models. Fitting a decision on this many logits takes about 15 seconds.
_MAX_SINGLE_MODEL_LOGITS = 20_000_000
_METRIC_DISPLAY_NAMES = {"macro_f1": "macro-F1", "recall_at_5": "recall@5"}


@dataclass(frozen=True)
class Candidate:
    """A single model or an ensemble, with its out-of-fold score."""

    model_indices: list[int]
    score: float


@dataclass(frozen=True)
class Recommendation:
    """The scores of the single models and of the selected ensemble.

    Attributes:
        edition: Defines the metric.
        observation_count: The number of scored observations.
        is_fitted: Whether the commands fit a decision. Otherwise they use equal weights and `--rules winner`.
        is_validation: Whether the files are validation scores with their stored labels.
        single_models: The best first.
        ensemble: None if the ensemble selection keeps only one model.
        confidence_interval: The 95% paired bootstrap interval of the ensemble's score minus the best single model's.
    """

    edition: Edition
    observation_count: int
    is_fitted: bool
    is_validation: bool
    single_models: list[Candidate]
    ensemble: Candidate | None = None
    confidence_interval: tuple[float, float] = (0, 0)

    @property
    def protocol(self) -> str:
        """The name under which the manual defines this way of scoring."""
        return "local estimate" if self.is_validation else "competition"

    @property
    def metric_name(self) -> str:
        """Includes the protocol, because train.py and models.csv report the closed-set metric without a decision."""
        return f"{_METRIC_DISPLAY_NAMES.get(self.edition.metric, self.edition.metric)} ({self.protocol})"

    @property
    def is_lower_better(self) -> bool:
        return is_cost(self.edition.metric)

    @property
    def is_ensemble_better(self) -> bool:
        """Ignores significance, because the better point estimate still has the better expected score."""
        if self.ensemble is None:
            return False
        difference = round(self.ensemble.score - self.single_models[0].score, 3)
        return difference < 0 if self.is_lower_better else difference > 0

    @property
    def is_significant(self) -> bool:
        lower_bound, upper_bound = self.confidence_interval
        return not lower_bound <= 0 <= upper_bound

    @property
    def best_candidate(self) -> Candidate:
        return self.ensemble if self.ensemble and self.is_ensemble_better else self.single_models[0]

    def format_summary(self, model_titles: Sequence[str]) -> str:
        """Describe the recommendation in one or two sentences."""
        models = " + ".join(model_titles[model_index] for model_index in self.best_candidate.model_indices)
        score = f"{self.metric_name} {self.best_candidate.score:.3f}"
        if len(model_titles) == 1:
            return f"{models}: {score}."
        if self.ensemble is None:
            return f"No ensemble outperforms {models}: {score}."

        lower_bound, upper_bound = self.confidence_interval
        difference = self.ensemble.score - self.single_models[0].score
        gain = f"{difference:+.3f} (95% paired interval: {lower_bound:+.3f} to {upper_bound:+.3f})"
        if not self.is_ensemble_better:
            return f"No ensemble outperforms {models}: {score}. The ensemble's difference is {gain}."
        caveat = "" if self.is_significant else " The gain is not significant."
        return f"Combine {models}: {score}, which is {gain} against the best single model.{caveat}"


@dataclass(frozen=True)
class SubmissionCommands:
    """Shell commands that write a submission. `caveat` says what the user must edit in them, and is usually empty."""

    lines: list[str]
    caveat: str


@dataclass(frozen=True)
class _CrossValidationResult:
    """What postprocess.py does with a list of models.

    Attributes:
        weights: The models' weights, as selected on all observations.
        predictions: Out-of-fold class ids of shape (num_observations, top_k), indexed by observation id.
    """

    weights: list[float]
    predictions: pd.DataFrame


def recommend_submission(comparison: ModelComparison, model_ranking: list[int]) -> Recommendation:
    """Compare the ensemble with the single models. `model_ranking` lists the models in descending order of accuracy."""
    dataset = comparison.dataset
    edition_name = dataset.edition.name if dataset and "edition" not in comparison.provenances[0] else None
    edition = resolve_edition(comparison.reference, dataset, edition_name)
    is_validation = comparison.uses_stored_labels and not comparison.is_test_split
    compare = partial(_compare_candidates, model_ranking=model_ranking, edition=edition, is_validation=is_validation)

    if is_validation:
        # All models get the same sample, so that their scores are paired.
        members = ValidationSampler(comparison.members).sample(range(len(comparison.members)))
        settings = FitSettings(
            edition.metric,
            annotations=comparison.prior_table,
            test_image_counts=_find_test_image_counts(comparison),
            edition=edition,
        )
        recommendation = compare(members, partial(_cross_validate_fitted_decision, settings=settings), is_fitted=True)
        if recommendation is not None:
            return recommendation

    members = sample_test_scores(comparison.members)
    recommendation = compare(members, partial(_cross_validate_winner_rules, edition=edition), is_fitted=False)
    assert recommendation is not None, "the winner rules need no minimum number of observations"
    return recommendation


def _compare_candidates(
    members: list[Scores],
    cross_validate: Callable[[list[Scores]], _CrossValidationResult | None],
    *,
    model_ranking: list[int],
    edition: Edition,
    is_fitted: bool,
    is_validation: bool,
) -> Recommendation | None:
    """Cross-validate all models together and the top-ranked models alone. Return None if the former fails."""
    ensemble_result = cross_validate(members)
    if ensemble_result is None:
        return None

    single_results: dict[int, _CrossValidationResult] = {}
    if len(members) > 1:
        logits_per_model = len(members[0].observations) * len(members[0].class_ids)
        max_single_models = max(_MAX_SINGLE_MODEL_LOGITS // logits_per_model, 1)
        for model_index in model_ranking[:max_single_models]:
            result = cross_validate([members[model_index]])
            if result is not None:
                single_results[model_index] = result
    if not single_results:
        single_results[model_ranking[0]] = ensemble_result

    # All candidates are scored on the observations that all of them predict.
    results = [ensemble_result, *single_results.values()]
    common_ids = reduce(pd.Index.intersection, [result.predictions.index for result in results])
    scores = members[0].take(np.flatnonzero(pd.Index(members[0].observation_ids).isin(common_ids)))
    create_metric = partial(_create_metric, scores=scores, edition=edition, is_validation=is_validation)
    ensemble_metric, groups = create_metric(ensemble_result)
    single_metrics = {model_index: create_metric(result)[0] for model_index, result in single_results.items()}

    unit_weights = np.ones(len(groups))
    single_models = [Candidate([model_index], metric(unit_weights)) for model_index, metric in single_metrics.items()]
    single_models.sort(key=lambda candidate: candidate.score, reverse=not is_cost(edition.metric))

    selected_models = [model_index for model_index in model_ranking if ensemble_result.weights[model_index]]
    if len(selected_models) == 1:
        return Recommendation(edition, len(groups), is_fitted, is_validation, single_models)

    best_single_metric = single_metrics[single_models[0].model_indices[0]]
    interval = compute_bootstrap_interval(
        lambda sample_weight: ensemble_metric(sample_weight) - best_single_metric(sample_weight), groups
    )
    ensemble = Candidate(selected_models, ensemble_metric(unit_weights))
    return Recommendation(edition, len(groups), is_fitted, is_validation, single_models, ensemble, interval)


def _create_metric(
    result: _CrossValidationResult, scores: Scores, edition: Edition, is_validation: bool
) -> tuple[Callable[[np.ndarray], float], np.ndarray]:
    """Return the metric of `result` as a function of sample weights, and the bootstrap group of each weight.

    It is postprocess.py's local estimate for validation scores, and evaluate.py's metric otherwise.
    """
    predictions = scores.class_index.encode_labels(result.predictions.loc[scores.observations.ids].to_numpy())
    if is_validation:
        return create_local_metric(edition.metric, scores, predictions, edition.open_set)
    targets, groups = get_targets_and_groups(scores)
    is_scored = (targets != UNKNOWN) | (edition.metric != "recall_at_5")  # its test tables have no unknown species
    poisonous_indices = [] if scores.poisonous is None else np.flatnonzero(scores.poisonous).tolist()
    metric = partial(compute_metric, edition.metric, targets[is_scored], predictions[is_scored], poisonous_indices)
    return metric, groups[is_scored]


def _cross_validate_fitted_decision(members: list[Scores], settings: FitSettings) -> _CrossValidationResult | None:
    """Cross-validate `postprocess.py --fit`. Return None if there are too few observations to fit on."""
    decision, out_of_fold = fit_out_of_fold(members, settings)
    if out_of_fold is None:
        return None
    predictions = pd.DataFrame(out_of_fold.predictions, out_of_fold.scores.observations.ids)
    return _CrossValidationResult(decision.get_weights(len(members)), predictions)


def _cross_validate_winner_rules(members: list[Scores], edition: Edition) -> _CrossValidationResult:
    """Cross-validate `postprocess.py --rules winner` on a greedily selected equal-weight ensemble."""
    targets, groups = get_targets_and_groups(members[0])
    member_logits = [member.observations.mean_pool(member.logits) for member in members]
    folds = assign_group_folds(groups)
    fold_predictions = []
    for fold in np.unique(folds):
        is_train = folds != fold
        weights = _select_greedy_ensemble([logits[is_train] for logits in member_logits], targets[is_train])
        result = Decision().predict(combine_scores(members, weights), edition)
        fold_predictions.append(pd.DataFrame(result.predictions, result.observation_ids)[~is_train])
    return _CrossValidationResult(_select_greedy_ensemble(member_logits, targets), pd.concat(fold_predictions))


def _select_greedy_ensemble(member_logits: list[np.ndarray], targets: np.ndarray) -> list[float]:
    """Add models one at a time while the accuracy of their mean logits improves, and return equal weights for them.

    Args:
        member_logits: One array of shape (num_observations, num_classes) per model.
        targets: Shape (num_observations,). Class indices.
    """
    model_count = len(member_logits)
    remaining_models = list(range(model_count))
    summed_logits = np.zeros_like(member_logits[0])
    best_correct_count = -1
    while remaining_models:
        correct_counts = {
            model_index: ((summed_logits + member_logits[model_index]).argmax(1) == targets).sum()
            for model_index in remaining_models
        }
        best_model = max(remaining_models, key=correct_counts.__getitem__)
        if correct_counts[best_model] <= best_correct_count:
            break
        remaining_models.remove(best_model)
        summed_logits = summed_logits + member_logits[best_model]
        best_correct_count = correct_counts[best_model]
    weights = [float(model_index not in remaining_models) for model_index in range(model_count)]
    return normalize_weights(weights, model_count)


def _find_test_image_counts(comparison: ModelComparison) -> np.ndarray | None:
    """Return the image count of each test observation, from the test scores if they exist, as postprocess.py does."""
    test_scores_path = _find_test_scores(comparison, 0)
    if test_scores_path:
        image_counts = Scores.load(test_scores_path, logits=False).observations.sizes
    elif comparison.dataset and "test" in comparison.dataset.splits:
        image_counts = comparison.dataset.get_table("test")["observation"].value_counts().to_numpy()
    else:
        return None
    return image_counts if len(image_counts) >= MIN_TABLE_SIZE else None


def describe_missing_data(comparison: ModelComparison, recommendation: Recommendation) -> str:
    """Return a warning if the recommendation was computed without the dataset of the scores, or else ""."""
    recorded_location = next(
        (provenance["data"] for provenance in comparison.provenances if "data" in provenance), None
    )
    if comparison.dataset is None and recorded_location:
        warning = f"The dataset of these scores was not found at {recorded_location}, so the page may lack images."
    elif comparison.dataset and recommendation.is_fitted and comparison.prior_table is None:
        warning = f"The training tables of {comparison.dataset} contain none of the scored observations."
    else:
        return ""
    if recommendation.is_fitted:
        warning += (
            " The decision was fitted without the metadata priors and the test table, which can change the scores and "
            "the recommendation."
        )
    return f"{warning} Pass the dataset's location as --data."


def build_submission_commands(
    comparison: ModelComparison, recommendation: Recommendation, candidate: Candidate
) -> SubmissionCommands:
    """Return the commands that write the submission of `candidate`: infer.py where needed, then postprocess.py."""
    paths = [comparison.paths[model_index] for model_index in candidate.model_indices]
    dataset = comparison.dataset
    commands = []
    test_paths = []
    placeholder_paths = []
    for model_index, path in zip(candidate.model_indices, paths, strict=True):
        test_path = _find_test_scores(comparison, model_index)
        if test_path is None and dataset and "test" in dataset.splits and _is_run_validation_file(path):
            test_path = path.with_name(TEST_SCORES_FILE)
            arguments = ["--ckpt", _format_path(path.parent), *_format_data_arguments(dataset)]
            commands.append(["python", "infer.py", *arguments, "--out", _format_path(test_path.with_suffix(".csv"))])
        elif test_path is None:
            test_path = path
            placeholder_paths.append(_format_path(path))
        test_paths.append(_format_path(test_path))

    command = ["python", "postprocess.py", *test_paths]
    if recommendation.is_fitted:
        command += ["--fit", *map(_format_path, paths)]
    else:
        command += ["--rules", "winner"]  # the reported score assumes them, even if a val.npz is next to the scores
    if dataset and comparison.is_data_overridden:
        command += _format_data_arguments(dataset)
    recorded_edition = get_edition_from_origin(comparison.provenances[candidate.model_indices[0]])
    if recommendation.edition.name != recorded_edition.name:
        command += ["--edition", recommendation.edition.name]
    command += ["--out", "submissions/ensemble.csv" if len(paths) > 1 else "submissions/single.csv"]
    commands.append(command)

    caveat = ""
    if placeholder_paths:
        caveat = (
            f"No test scores were found for {format_items(placeholder_paths, 2)}, so these paths are placeholders. "
            "Replace the positional arguments of postprocess.py with the test scores."
        )
    return SubmissionCommands([shlex.join(command) for command in commands], caveat)


def _find_test_scores(comparison: ModelComparison, model_index: int) -> Path | None:
    """Return the model's file if it contains test scores, or else its sibling with "test" instead of "val"."""
    path = comparison.paths[model_index]
    if comparison.provenances[model_index].get("split") == "test":
        return path
    prefix, separator, suffix = path.name.rpartition("val")
    sibling_path = path.with_name(f"{prefix}test{suffix}")
    return sibling_path if separator and sibling_path.is_file() else None


def _is_run_validation_file(path: Path) -> bool:
    return path.name == VALIDATION_SCORES_FILE and path.with_name("config.yaml").is_file()


def _format_data_arguments(dataset: Dataset) -> list[str]:
    arguments = ["--data", str(dataset.location)]
    for key, value in dataset.overrides.items():
        arguments += ["--set", f"{key}={value}"]
    return arguments


def _format_path(path: Path) -> str:
    """Make `path` absolute, unless the working directory is the repository root, in which the commands are run."""
    return str(path if Path("postprocess.py").is_file() else path.absolute())
