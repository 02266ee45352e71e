"""Provenance: which model a checkpoint, a scores file or a decision belongs to, and which data it was applied to."""

import json
import math
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from fungiclef.errors import UserError, format_items
from fungiclef.io import compute_digest

_DEFAULT_MODEL_NAME = "a model"
_WEIGHT_TOLERANCE = 0.01


class SubmissionFormat(TypedDict):
    """The layout of a data set's sample submission."""

    columns: list[str]
    id: str
    """The observation id column."""
    answer: str | None
    """The prediction column, or None if each class has a one-hot column."""
    by_name: bool
    """Whether predictions are class names instead of class ids."""


class Provenance(TypedDict, total=False):
    """The `origin` of a scores file, which is stored as JSON. Files from other programs have none of the keys."""

    model: dict[str, Any]
    """The `ModelIdentity`, as a dict."""
    config: dict[str, Any]
    """The training config of a single model, without its `runtime` section."""
    tta: str
    """The test-time augmentation of a single model."""
    checkpoints: list[str]
    """The checkpoint paths. Only inference sets this key, so it tells its scores from a run's validation scores."""
    inputs: str
    """A digest of the inference inputs, by which an up-to-date scores file is recognized."""
    ensemble: str
    """The averaging method, if several scores files were combined."""
    file: str
    """The path that the scores were loaded from, for messages."""

    data: str
    """The location of the data set. Missing for a DataFrame."""
    overrides: dict[str, str]
    """The --set values that the user gave."""
    remembered: dict[str, str]
    """The --set values inherited from the model's training data."""
    edition: str
    open_set: bool
    """Whether the data may contain unknown species. Older files lack the key."""
    split: str
    form: SubmissionFormat
    absent_classes: list[int]
    """The ids of the model's classes that the data set lacks."""
    unanswered_before: list[int]
    """For each entry of `Scores.unanswered`, the number of scored observations that precede it in the table."""
    overrides_poison_lists: bool
    """Whether `Scores.poisonous` came from the user, and replaces the lists stored in models and decisions."""


DATASET_KEYS = (
    "data",
    "overrides",
    "remembered",
    "edition",
    "open_set",
    "split",
    "form",
    "unanswered_before",
    "absent_classes",
    "overrides_poison_lists",
)
"""The keys of `Provenance` that describe the data and not the model. An ensemble inherits them from its members."""


@dataclass(frozen=True)
class ModelIdentity:
    """A fingerprint of a model or an ensemble. The field names are keys in checkpoints, scores files and decisions.

    Some files record less: the oldest only the `settings`, and those of other programs only a `name`.
    """

    name: str = _DEFAULT_MODEL_NAME
    id: str | None = None
    """A digest of the weights."""
    settings: str | None = None
    """A digest of the config."""
    ancestors: tuple[str, ...] = ()
    """The ids of the models that training was initialized from, the parent first."""
    finished: bool = True
    code: str | None = None
    """The git commit that trained the model."""
    members: tuple["ModelIdentity", ...] = ()
    """For an ensemble: its models."""
    weights: tuple[float, ...] = ()
    """For an ensemble: the weight of each member."""
    averaging: str = "logits"
    """For an ensemble: what is averaged over the members."""

    @classmethod
    def from_origin(cls, origin: Mapping[str, Any]) -> "ModelIdentity":
        """Return the identity in a `Provenance`, or the partial one that its `file` and `config` give."""
        if "model" in origin:
            return cls.from_dict(origin["model"])
        config_digest = compute_config_digest(origin["config"]) if "config" in origin else None
        return cls(origin.get("file", _DEFAULT_MODEL_NAME), settings=config_digest)

    @classmethod
    def from_members(
        cls, members: Sequence["ModelIdentity"], weights: Sequence[float], averaging: str = "logits"
    ) -> "ModelIdentity":
        """Return an ensemble's identity, without zero-weight members. A single model's logits keep its identity."""
        weighted_members = [(member, float(weight)) for member, weight in zip(members, weights, strict=True) if weight]
        active_members, active_weights = zip(*weighted_members, strict=True)
        if len(active_members) == 1 and averaging == "logits":
            return active_members[0]
        terms = format_items(f"{member.name} x {weight:.2f}" for member, weight in weighted_members)
        return cls(
            f"the mean {averaging} of {terms}",
            finished=all(member.finished for member in active_members),
            members=active_members,
            weights=active_weights,
            averaging=averaging,
        )

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "ModelIdentity":
        return replace(
            cls(**fields),
            ancestors=tuple(fields["ancestors"]),
            members=tuple(map(cls.from_dict, fields["members"])),
            weights=tuple(fields["weights"]),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:6]})" if self.id else self.name

    @property
    def is_anonymous(self) -> bool:
        """Whether nothing but a name is recorded."""
        return not (self.id or self.settings or self.members)

    def flatten_members(self) -> list[tuple["ModelIdentity", float]]:
        """Return the (model, weight) pairs whose weighted logits sum to this model's, expanding nested ensembles."""
        if not self.members or self.averaging != "logits":
            return [(self, 1.0)]
        return [
            (model, member_weight * model_weight)
            for member, member_weight in zip(self.members, self.weights, strict=True)
            for model, model_weight in member.flatten_members()
        ]

    def is_compatible_with(self, other: "ModelIdentity") -> bool:
        """Return False only if the two identities are known to be different models."""
        if self.is_anonymous or other.is_anonymous:
            return True
        if self.members or other.members:
            return self._has_matching_members(other, ModelIdentity.is_compatible_with)
        if self.id and other.id:
            return self.id == other.id
        return self.settings == other.settings

    def is_compatible_with_ancestor(self, other: "ModelIdentity") -> bool:
        """Return True if this may be `other`, or `other` after further training, such as on pseudo-labels."""
        if self.members or other.members:
            return self._has_matching_members(other, ModelIdentity.is_compatible_with_ancestor)
        return self.is_compatible_with(other) or other.id in self.ancestors

    def _has_matching_members(self, other: "ModelIdentity", is_match: "_IdentityPredicate") -> bool:
        if self.averaging != other.averaging or len(self.members) != len(other.members):
            return False

        def is_in_other(member: ModelIdentity, weight: float) -> bool:
            return any(
                is_match(member, other_member) and math.isclose(weight, other_weight, abs_tol=_WEIGHT_TOLERANCE)
                for other_member, other_weight in zip(other.members, other.weights, strict=True)
            )

        return all(is_in_other(member, weight) for member, weight in zip(self.members, self.weights, strict=True))


type _IdentityPredicate = Callable[[ModelIdentity, ModelIdentity], bool]


def match_identities(expected: Sequence[ModelIdentity], candidates: Sequence[ModelIdentity]) -> list[int | None]:
    """Return the index in `candidates` of each expected model, or None. No index occurs twice.

    Models are matched by their digests first, then by name. The remaining compatible ones are matched in order.
    """
    indices: list[int | None] = [None] * len(expected)
    for is_match in (_has_same_digests, _has_same_name_only, ModelIdentity.is_compatible_with):
        for expected_index, identity in enumerate(expected):
            if indices[expected_index] is not None:
                continue
            for candidate_index, candidate in enumerate(candidates):
                if candidate_index not in indices and is_match(identity, candidate):
                    indices[expected_index] = candidate_index
                    break
    return indices


def require_matching_identities(
    expected: Sequence[ModelIdentity], candidates: Sequence[ModelIdentity], description: str
) -> list[int]:
    """Like `match_identities`, but raise UserError if a model has no match. `description` names the candidates."""
    indices = match_identities(expected, candidates)
    missing = [identity for identity, index in zip(expected, indices, strict=True) if index is None]
    if missing:
        raise UserError(
            f"{description} must come from {format_items(missing)}, but come from {format_items(candidates)}."
        )
    return [index for index in indices if index is not None]


def _has_same_digests(first: ModelIdentity, second: ModelIdentity) -> bool:
    return not first.is_anonymous and not second.is_anonymous and first.is_compatible_with(second)


def _has_same_name_only(first: ModelIdentity, second: ModelIdentity) -> bool:
    return first.is_anonymous and second.is_anonymous and first.name == second.name != _DEFAULT_MODEL_NAME


def compute_config_digest(config: object) -> str:
    """Return a digest that does not distinguish 1 from 1.0: a float field's default of 1 is reloaded as 1.0."""
    return compute_digest(json.loads(json.dumps(config), parse_int=float))


def flatten_config(config: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the values of a dumped config by dotted key."""
    return {f"{section}.{key}": value for section, values in config.items() for key, value in values.items()}


def find_config_differences(configs: Iterable[Mapping[str, Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """Return, for each dumped config, its values of the dotted keys on which the configs disagree."""
    flat_configs = [flatten_config(config) for config in configs]
    differing_keys = []
    for key in dict.fromkeys(key for config in flat_configs for key in config):
        value_digests = {compute_config_digest(config[key]) for config in flat_configs if key in config}
        if len(value_digests) > 1:
            differing_keys.append(key)
    return [{key: config[key] for key in differing_keys if key in config} for config in flat_configs]


@cache
def get_code_version() -> str | None:
    """Return the git commit of this package, with a digest of uncommitted changes, or None outside a checkout."""
    repository = Path(__file__).parents[2]
    if not (repository / ".git").exists():
        return None

    def run_git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", repository, *arguments], capture_output=True, check=True).stdout

    try:
        commit = run_git("rev-parse", "--short=10", "HEAD").decode().strip()
        changes = run_git("status", "--porcelain", "--", "src") + run_git("diff", "HEAD", "--", "src")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}-dirty-{compute_digest(changes)[:6]}" if changes else commit
