"""`fungiclef.decide`: fit, load or build the decision for a set of models, and apply it to their scores."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fungiclef.api.arguments import ScoresSource, ScoresSources, StrPath, open_test_scores, open_validation_scores
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.api.decide_options import DecideOptions
from fungiclef.class_index import ClassIndex
from fungiclef.competition.editions import Edition
from fungiclef.config.loading import validate_config
from fungiclef.data.class_mapping import resolve_poison_flags
from fungiclef.data.csv_reader import format_spreadsheet_csv
from fungiclef.data.dataset import Dataset
from fungiclef.data.poison_list import read_poisonous_ids
from fungiclef.decision import matching
from fungiclef.decision.decision import Decision, create_entropy_decision, create_winner_decision
from fungiclef.decision.ensemble import combine_collection
from fungiclef.decision.pseudo_labels import describe_pseudo_labels
from fungiclef.decision.rules import WinnerRules
from fungiclef.errors import UserError
from fungiclef.evaluation.answers import Answers
from fungiclef.io import write_text_with_rotation
from fungiclef.log import with_console_logging
from fungiclef.output_paths import HISTOGRAM_SUFFIX, PSEUDO_LABELS, SUBMISSION, prepare_output_path
from fungiclef.scores import Scores, ScoresCollection

logger = logging.getLogger(__name__)


@with_console_logging
def decide(
    scores: ScoresSources,
    *,
    fit: ScoresSources | None = None,
    via: ScoresSources | None = None,
    decision: StrPath | Decision | None = None,
    val: ScoresSource | None = None,
    data: DataSource | None = None,
    out: StrPath | None = None,
    command: str = "",
    **options: Any,
) -> Answers:
    """Turn per-image scores into one prediction per observation. See docs/decisions.md.

    By default, the decision is fitted on the runs' val.npz files. Without those, the 2022 winner's rules apply.
    `fit`, `decision` and `val` are mutually exclusive.

    Args:
        scores: The test scores of one or more models: `Scores`, scores files, or runs that contain a test.npz.
        fit: The validation scores to fit the decision on, one per model. A run stands for its val.npz.
        via: If `scores` come from a second round, the first-round models' scores of the same images.
        decision: A `Decision` or a .decision.json file to apply.
        val: Validation scores for the histogram and the local score of a rule-based decision.
        data: The training data, for the metadata priors and the poison list. Default: the data of the scores.
        out: The submission file to write, together with its decision, record and histogram.
        command: The command line to store in the submission's record.
        **options: The fields of `DecideOptions`, such as `metric`, `rules` and `reject_share`.

    Returns:
        The predictions, with the combined scores and the decision.

    Raises:
        UserError: If the arguments conflict, or if the scores and the decision belong to different models.

    Example:
        >>> answers = fungiclef.decide(["runs/a", "runs/b"], metric="track3", out="submissions/ab.csv")
        >>> answers.decision.local
    """
    settings = validate_config(DecideOptions, options, "Invalid options")
    _validate_arguments(settings, fit=fit, via=via, decision=decision, val=val)
    members = open_test_scores(scores)
    dataset = None if data is None else open_dataset(data, inherited_overrides=_get_recorded_overrides(members))

    inputs = [*members.sources, decision, val, settings.poison]
    if out is not None:
        prepare_output_path(out, SUBMISSION, inputs=inputs, dataset=dataset)
    if settings.pseudo_labels:
        prepare_output_path(
            settings.pseudo_labels, PSEUDO_LABELS, inputs=[*inputs, out], dataset=dataset, parameter="--pseudo-labels"
        )

    for identity in members.identities:
        if not identity.finished:
            logger.warning("The scores of %s come from an unfinished training run.", identity)
    edition = matching.resolve_edition(members.summaries[0], dataset, settings.edition)
    if settings.reject_share and not edition.open_set:
        logger.warning("--reject-share is ignored, because a closed-set dataset has no unknown class.")
    members = _apply_poison_list(members, dataset, settings.poison)

    selected = None
    if fit is not None:
        via_scores = None if via is None else open_test_scores(via)
        selected = _fit_decision(members, open_validation_scores(fit), via_scores, edition, dataset, settings)
    elif decision is not None:
        selected = _load_decision(decision, members, settings.reject_share)
    elif val is None and not settings.uses_rules:
        selected = _fit_default_decision(members, edition, dataset, settings)

    combined = combine_collection(members, selected.weights if selected else None)
    validation = None if val is None else matching.require_matching_validation(combined, open_validation_scores(val))
    if selected is None:
        selected = create_rule_decision(combined, validation, edition, settings)
    answers = Answers.from_scores(combined, matching.bind_decision(selected, members.identities, combined), edition)

    if out is not None:
        _write_submission(answers, validation, Path(out), command)
    if settings.pseudo_labels:
        table = answers.pseudo_labels(settings.pseudo_share, settings.pseudo_balanced)
        write_text_with_rotation(settings.pseudo_labels, format_spreadsheet_csv(table))
        logger.info("Wrote %s: %s", settings.pseudo_labels, describe_pseudo_labels(table))
    return answers


def create_rule_decision(
    test: Scores, validation: Scores | None, edition: Edition, settings: DecideOptions
) -> Decision:
    """Return the rule-based decision that `settings` select, by default the 2022 winner's."""
    if settings.rules == "entropy":
        return create_entropy_decision(edition, validation, test, settings.reject_share)
    constants = settings.winner_constants | settings.model_dump(include={"reject_share"}, exclude_none=True)
    return create_winner_decision(WinnerRules.model_validate(constants), edition, validation, test)


def read_prior_annotations(dataset: Dataset, class_index: ClassIndex) -> pd.DataFrame:
    """Return the train and val rows, from which the metadata priors are estimated, labeled with `class_index`'s ids."""
    table = dataset.train_val_table
    return table.assign(label=class_index.translate_labels(table["label"].to_numpy(), dataset.classes.index))


def log_decision_notes(decision: Decision) -> None:
    for note in decision.notes:
        logger.info("  %s", note)


def log_rules_fallback(error: UserError) -> None:
    logger.info("Using the winner's rules, because no decision can be fitted.\n  %s", error)


def _validate_arguments(settings: DecideOptions, **arguments: object) -> None:
    sources = [name for name in ("fit", "decision", "val") if arguments[name] is not None]
    if len(sources) > 1:
        raise UserError(f"--{' and --'.join(sources)} are mutually exclusive.")
    source = sources[0] if sources else None
    if settings.uses_rules and source in ("fit", "decision"):
        raise UserError(f"--rules and the winner's constants cannot be combined with --{source}.")
    if settings.winner_constants and settings.rules == "entropy":
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in settings.winner_constants)
        raise UserError(f"The winner's constants ({flags}) require --rules winner, not --rules entropy.")
    if arguments["via"] is not None and source != "fit":
        raise UserError("--via requires --fit.")
    if settings.has_fit_options and (settings.uses_rules or source in ("decision", "val")):
        raise UserError(
            "--metric and --without require a fitted decision (--fit, or runs with a val.npz). "
            "They cannot be combined with --rules, the winner's constants, --decision or --val."
        )


def _get_recorded_overrides(members: ScoresCollection) -> dict[str, str]:
    """Return the `--set` values with which the first member's data was read."""
    provenance = members.summaries[0].origin
    return provenance.get("remembered", {}) | provenance.get("overrides", {})


def _apply_poison_list(
    members: ScoresCollection, dataset: Dataset | None, poison_path: Path | None
) -> ScoresCollection:
    """Return `members` with their poison lists replaced by the one from --poison, or else from --data."""
    class_index = members.class_index
    if poison_path:
        poisonous_ids = read_poisonous_ids(poison_path, class_index.names_by_id)
        return members.override_poison_list(np.isin(class_index.ids, list(poisonous_ids)))
    is_poisonous = resolve_poison_flags(dataset, class_index) if dataset else None
    return members if is_poisonous is None else members.override_poison_list(is_poisonous)


def _load_decision(source: StrPath | Decision, members: ScoresCollection, reject_fraction: float | None) -> Decision:
    """Return the stored decision, with its weights in the order of `members`."""
    decision = source if isinstance(source, Decision) else Decision.load(Path(source))
    decision = decision.model_copy(update={"weights": matching.resolve_member_weights(decision, members.identities)})
    return decision if reject_fraction is None else decision.with_reject_fraction(reject_fraction)


def _fit_default_decision(
    members: ScoresCollection, edition: Edition, dataset: Dataset | None, settings: DecideOptions
) -> Decision | None:
    """Fit a decision on the val.npz files of the members' runs. Return None if there is nothing to fit on."""
    try:
        sources = matching.find_validation_sources(members)
        if sources is None:
            raise UserError("No val.npz was found for these scores. Pass it as --fit.")
        decision = _fit_decision(members, ScoresCollection(sources), None, edition, dataset, settings)
    except UserError as error:
        if settings.has_fit_options:
            raise UserError(f"--metric and --without require --fit or a run's val.npz. {error}") from None
        log_rules_fallback(error)
        return None
    return decision if decision.policy else None


def _fit_decision(
    members: ScoresCollection,
    validation: ScoresCollection,
    via: ScoresCollection | None,
    edition: Edition,
    dataset: Dataset | None,
    settings: DecideOptions,
) -> Decision:
    """Fit a decision on `validation`, and transfer it to `members` if they continue the validated models.

    In that case, `via` holds the test scores of the validated models.
    """
    from fungiclef.decision.fitting import FitSettings, fit_decision, transfer_decision  # SciPy is slow to import

    validation = matching.match_validation_scores(members, validation, any_successor=via is not None)
    source_members = matching.find_source_test_scores(members, validation, via)
    summaries = [*validation.summaries, *members.summaries]
    fit_settings = FitSettings(
        metric=settings.metric or edition.metric,
        reject_fraction=settings.reject_share,
        annotations=_find_prior_annotations(dataset, summaries, members.class_index),
        disabled_parts=settings.without,
        edition=edition,
    )
    decision = fit_decision(validation, fit_settings, source_members)
    log_decision_notes(decision)

    weights = np.array(decision.get_weights(len(members)))
    active_indices = np.flatnonzero(weights).tolist()
    if all(source_members.sources[index] is members.sources[index] for index in active_indices):
        return decision
    logger.info("  Transferring the decision to the second round, using both rounds' scores of the same images.")
    decision = decision.model_copy(update={"weights": weights[active_indices].tolist()})
    decision = transfer_decision(decision, source_members.select(active_indices), members.select(active_indices))
    weights[active_indices] = decision.get_weights(len(active_indices))
    return decision.model_copy(update={"weights": weights.tolist()})


def _find_prior_annotations(
    dataset: Dataset | None, summaries: list[Scores], class_index: ClassIndex
) -> pd.DataFrame | None:
    """Return the annotations for the metadata priors, from `dataset` or else from the data that `summaries` record.

    The first of `summaries` must be validation scores, whose observations identify the matching dataset.
    """
    validation = summaries[0]
    if not validation.metadata:
        return None
    candidates = [dataset] if dataset else (Dataset.from_provenance(summary.origin) for summary in summaries)
    for candidate in candidates:
        if not candidate or "train" not in candidate.splits:
            continue
        if candidate.train_val_table["observation"].isin(validation.observation_ids).any():
            return read_prior_annotations(candidate, class_index)
        if dataset:
            raise UserError(f"{validation.get_name()} contains none of the labeled observations of --data.")
    location = validation.origin.get("data")
    if dataset is None and location and not Path(location).exists():
        logger.warning("The metadata priors are disabled: %s does not exist. Pass its new path as --data.", location)
    return None


def _write_submission(answers: Answers, validation: Scores | None, output_path: Path, command: str) -> None:
    """Write the submission, its sidecar files and the histogram of top scores."""
    from fungiclef.decision.histogram import plot_top_scores  # Matplotlib is slow to import

    result = answers.result
    for line in result.details:
        logger.info("%s", line)
    for warning in result.warnings:
        logger.warning("%s", warning)
    answers.save(output_path, command)

    series = {"test": result.top_scores}
    if validation:
        series["validation"] = answers.decision.predict(validation, answers.edition).top_scores
    plot_top_scores(series, result.threshold, result.score_name, output_path.with_suffix(HISTOGRAM_SUFFIX))
