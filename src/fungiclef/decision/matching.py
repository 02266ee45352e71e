"""Match test scores with their validation scores, their decision and their edition, using their provenance."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fungiclef.competition.editions import Edition, get_edition_from_origin
from fungiclef.data.dataset import Dataset
from fungiclef.decision.decision import Decision
from fungiclef.decision.sampling import combine_validation_scores
from fungiclef.errors import UserError, format_items
from fungiclef.provenance import ModelIdentity, match_identities, require_matching_identities
from fungiclef.scores import TEST_SCORES_FILE, VALIDATION_SCORES_FILE, Scores, ScoresCollection, load_scores

_MAX_LEAKED_FRACTION = 0.5
_MAX_LISTED_MODELS = 12


def find_validation_file(model: ModelIdentity, directories: Iterable[Path]) -> Path | None:
    """Return the val.npz that training or importing wrote for `model` in one of `directories`."""
    for directory in directories:
        path = directory / VALIDATION_SCORES_FILE
        if not path.is_file():
            continue
        summary = load_scores(path, logits=False)
        is_from_inference = "checkpoints" in summary.origin  # the model may have been trained on those images
        if summary.labels is not None and not is_from_inference and summary.identity.is_compatible_with(model):
            return path
    return None


def find_validation_sources(members: ScoresCollection) -> list[Path | Scores] | None:
    """Return the validation scores of each of `members`, or None if any member has none.

    They are looked up in the run directory that holds a test.npz, and beside the checkpoints that gave the scores.
    """
    sources: list[Path | Scores] = []
    for source, summary in zip(members.sources, members.summaries, strict=True):
        directories = [Path(checkpoint).parent for checkpoint in summary.origin.get("checkpoints", [])]
        if isinstance(source, Path) and source.name == TEST_SCORES_FILE:
            directories.insert(0, source.parent)
        paths = []
        weights = []
        for model, weight in summary.identity.flatten_members():
            path = find_validation_file(model, directories)
            if path is None:
                return None
            paths.append(path)
            weights.append(weight)
        sources.append(paths[0] if len(paths) == 1 else combine_validation_scores(ScoresCollection(paths), weights))
    return sources


def match_validation_scores(
    members: ScoresCollection, validation: ScoresCollection, any_successor: bool = False
) -> ScoresCollection:
    """Return the validation scores of each member or of its ancestor, in the order and the classes of `members`.

    Observations that a model was trained on are dropped when its scores are loaded.

    Args:
        members: The test scores.
        validation: One validation file per member, in any order.
        any_successor: Pair unmatched models by position. A refitted probe needs this, because it has no ancestor.

    Raises:
        UserError: If the counts differ, or if a member has no match.
    """
    indices = _match_models(members.identities, validation.identities, any_successor)
    return validation.select(indices).align_classes(members.class_index).map(_drop_leaked_observations)


def require_matching_validation(scores: Scores, validation: ScoresCollection) -> Scores:
    """Return the validation scores of exactly the model or ensemble of `scores`. An ancestor's are a UserError."""
    matched = match_validation_scores(ScoresCollection([scores]), validation)
    require_matching_identities([scores.identity], matched.identities, "The validation scores")
    return matched[0]


def find_source_test_scores(
    members: ScoresCollection, validation: ScoresCollection, via: ScoresCollection | None
) -> ScoresCollection:
    """Return, for each member, the test scores of the model that produced its validation scores.

    Args:
        members: The test scores. A member that produced its validation scores is returned unchanged.
        validation: The result of `match_validation_scores`.
        via: The first round's test scores. The default is the test.npz beside each validation file.

    Raises:
        UserError: If a second-round member has no first-round test scores.
    """
    sources = list(members.sources)
    for index, (member, source_model) in enumerate(zip(members.identities, validation.identities, strict=True)):
        if via and len(via) == len(members) and member.is_anonymous:
            sources[index] = via.sources[index]
        elif not member.is_compatible_with(source_model):
            candidates = via or _find_sibling_test_scores(validation.sources[index])
            (candidate_index,) = match_identities([source_model], candidates.identities)
            if candidate_index is None:
                raise UserError(
                    f"The validation scores are from {source_model}, but the test scores are from {member}. To "
                    f"transfer the decision, pass the scores of {source_model.name} on the same test images as --via."
                )
            sources[index] = candidates.sources[candidate_index]
    return ScoresCollection(sources).align_classes(members.class_index)


def bind_decision(decision: Decision, models: Sequence[ModelIdentity], scores: Scores) -> Decision:
    """Return a copy of `decision` that records its models, with ensembles flattened, and the classes of `scores`."""
    flat_models = []
    flat_weights = []
    for member, member_weight in zip(models, decision.get_weights(len(models)), strict=True):
        for model, weight in member.flatten_members():
            flat_models.append(model)
            flat_weights.append(member_weight * weight)

    classes = decision.classes or scores.classes  # the fitted parts depend on the decision's class order
    if scores.origin.get("overrides_poison_lists"):
        classes = replace(classes, poisonous=None, overrides_poison_lists=True)
    name = scores.get_name("The scores file")
    classes = classes.align(classes.index.merge(scores.class_index, name), name)
    return decision.model_copy(update={"models": flat_models, "weights": flat_weights, "classes": classes})


def resolve_member_weights(decision: Decision, members: Sequence[ModelIdentity]) -> list[float]:
    """Return the weight that `decision` assigns to each of `members`, which are models or ensembles in any order.

    Raises:
        UserError: If the models are not those of the decision, or an ensemble weights its models differently.
    """
    if not decision.models:
        return decision.get_weights(len(members))
    # One (member index, model, weight within the member) per model.
    actual = [
        (index, model, weight) for index, member in enumerate(members) for model, weight in member.flatten_members()
    ]
    actual_models = [model for _, model, _ in actual]
    expected = list(zip(decision.models, decision.get_weights(len(decision.models)), strict=True))
    if len(actual) < len(expected):  # models with a weight of 0 may be omitted
        expected = [(model, weight) for model, weight in expected if weight]
    expected_models = [model for model, _ in expected]

    if len(actual) == 1 and actual_models[0].is_anonymous:
        is_listed = any(model.name == actual_models[0].name for model in expected_models)
        if not is_listed:  # a single file without provenance may hold the entire ensemble
            return [1.0]

    matches = match_identities(actual_models, expected_models)
    required = {index: model for index, (model, weight) in enumerate(expected) if weight}
    if None in matches or not required.keys() <= set(matches):
        raise UserError(
            f"The decision is for the models {format_items(required.values(), _MAX_LISTED_MODELS)}, but got "
            f"{format_items(members, _MAX_LISTED_MODELS)}. Create a new decision for these."
        )

    member_weights: dict[int, float] = {}
    for (index, _, weight_in_member), match in zip(actual, matches, strict=True):
        assert match is not None
        _, expected_weight = expected[match]
        member_weight = expected_weight / weight_in_member
        if not math.isclose(member_weights.setdefault(index, member_weight), member_weight, rel_tol=1e-4):
            raise UserError(
                f"The member weights of {members[index]} differ from those in --decision. "
                "Pass each member's file instead."
            )
    return list(member_weights.values())


def resolve_edition(scores: Scores, dataset: Dataset | None, name: str | None = None) -> Edition:
    """Return the edition of the table behind `scores`, or the edition `name` with that table's `open_set`.

    `dataset` can close the set. It can open it only by an override, because it may be the training data alone.
    """
    origin = scores.origin
    if dataset is None and "open_set" not in origin:
        with suppress(UserError):
            dataset = Dataset.from_provenance(origin)
    if dataset and ("open_set" in dataset.overrides or not dataset.edition.open_set):
        origin = origin | {"open_set": dataset.edition.open_set}
    return get_edition_from_origin(origin, name)


def _find_sibling_test_scores(validation_source: Path | Scores) -> ScoresCollection:
    """Return a collection with the test.npz in the directory of `validation_source`, or an empty one."""
    if isinstance(validation_source, Path):
        path = validation_source.with_name(TEST_SCORES_FILE)
        if path.is_file():
            return ScoresCollection([path])
    return ScoresCollection([])


def _match_models(
    models: Sequence[ModelIdentity], validation_models: Sequence[ModelIdentity], any_successor: bool
) -> list[int]:
    """Return an index into `validation_models` for each model: by identity, then by ancestry, then by position."""
    if len(models) != len(validation_models):
        raise UserError(
            f"Expected {len(models)} validation files, one per scores file, but got {len(validation_models)}."
        )
    matches = match_identities(models, validation_models)
    unused_indices = [index for index in range(len(validation_models)) if index not in matches]
    for model_index, model in enumerate(models):
        if matches[model_index] is not None:
            continue
        for index in unused_indices:
            if model.is_compatible_with_ancestor(validation_models[index]):
                matches[model_index] = index
                unused_indices.remove(index)
                break

    if unused_indices and not any_successor:
        unmatched_models = [model for model, match in zip(models, matches, strict=True) if match is None]
        unused_models = [validation_models[index] for index in unused_indices]
        raise UserError(
            f"The scores are from {format_items(unmatched_models)}, but the validation scores are from "
            f"{format_items(unused_models)}. A decision is valid only for the model that it was fitted on. Pass each "
            "model's val.npz or, for a second round, add --via with the first round's test scores."
        )
    return [unused_indices.pop(0) if match is None else match for match in matches]


def _drop_leaked_observations(validation: Scores) -> Scores:
    """Return `validation` without the observations that have an image in the model's training set."""
    name = validation.get_name("The validation file")
    if validation.origin.get("split") == "test":
        raise UserError(f"{name} holds scores of the test split, whose labels are never fitted on. Use a val.npz.")
    is_training_image = _get_training_mask(validation)
    if not is_training_image.any():
        return validation
    is_leaked = np.isin(validation.observation_ids, validation.observation_ids[is_training_image])
    if is_leaked.mean() > _MAX_LEAKED_FRACTION:
        raise UserError(
            f"{name} holds scores of training images ({is_leaked.sum():,} of {len(is_leaked):,}), which would bias "
            "the fit. Use the val.npz in the run directory."
        )
    return validation.take(np.flatnonzero(~is_leaked))


def _get_training_mask(scores: Scores) -> np.ndarray:
    """Return `scores.trained_on`. If that optional array is missing, infer it from the split that infer.py scored."""
    if scores.trained_on is not None:
        return scores.trained_on
    origin = scores.origin
    is_trained_on_val = bool(origin.get("config", {}).get("data", {}).get("train_on_val"))
    is_training_split = "checkpoints" in origin and (origin.get("split") == "train" or is_trained_on_val)
    return np.full(len(scores.image_ids), is_training_split)
