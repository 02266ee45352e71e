"""The `Part` extension point, and the types that a part receives and returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fungiclef.competition.editions import Edition, get_edition_from_origin
from fungiclef.decision.calibration import TopKCandidates
from fungiclef.decision.functional import softmax
from fungiclef.decision.open_set.scores import ScoreInputs
from fungiclef.decision.serialization import StoredModel
from fungiclef.scores import Scores


class ObservationLogits:
    """The per-observation state that the parts of a policy update in turn.

    Attributes:
        scores: The ensemble's per-image scores.
        inverse_temperature: The factor that calibrates `scores.logits`.
        pooled_logits: The output of the part `pooling`, before its weight, `(num_observations, num_classes)`.
        logits: The weighted sum of the logit adjustments applied so far, `(num_observations, num_classes)`.
        unknown_probability: `(num_observations,)`.
    """

    pooled_logits: np.ndarray

    def __init__(self, scores: Scores, inverse_temperature: float, knn_distances: np.ndarray | None = None) -> None:
        self.scores = scores
        self.inverse_temperature = np.float32(inverse_temperature)
        self.logits = np.zeros((len(scores.observations), len(scores.class_ids)), np.float32)
        self.unknown_probability = np.zeros(len(self.logits))
        self._knn_distances = knn_distances

    @cached_property
    def mean_logits(self) -> np.ndarray:
        """The temperature-scaled mean over each observation's images, `(num_observations, num_classes)`."""
        return self.inverse_temperature * self.scores.observations.mean_pool(self.scores.logits)

    @property
    def score_inputs(self) -> ScoreInputs:
        """The inputs of the open-set score functions."""
        max_similarities = self.scores.closeness
        prototype_distances = None
        if max_similarities is not None:
            prototype_distances = 1 - self.scores.observations.mean_pool(max_similarities[:, None])[:, 0]
        return ScoreInputs(self.mean_logits, self.logits, prototype_distances, self._knn_distances)

    def get_metadata(self, field_name: str) -> np.ndarray:
        """Return one string per observation, which is empty where the value is missing."""
        if field_name not in self.scores.metadata:
            return np.full(len(self.logits), "")
        return self.scores.metadata[field_name][self.scores.observations.first_image_indices]

    def compute_probabilities(self) -> np.ndarray:
        """Return `(num_observations, num_classes + 1)` probabilities, with the unknown class last."""
        class_probabilities = softmax(self.logits)
        class_probabilities *= 1 - self.unknown_probability[:, None]
        return np.hstack([class_probabilities, self.unknown_probability[:, None]], dtype=np.float32)


@dataclass(frozen=True)
class FitSettings:
    """The options of a fit.

    Attributes:
        metric: The key of `METRICS` to optimize.
        reject_fraction: Reject this fraction of a table instead of fitting the rejection.
        annotations: The rows of the train and val splits, for the metadata priors.
        test_image_counts: The image count of each test observation. Test scores take precedence if they are given.
        disabled_parts: Names from `policy.PART_NAMES`.
        edition: Of the test table. The default is that of the validation scores.
        unknown_prior: The expected fraction of unknown observations. By default it is estimated.
    """

    metric: str = "macro_f1"
    reject_fraction: float | None = None
    annotations: pd.DataFrame | None = None
    test_image_counts: np.ndarray | None = None
    disabled_parts: Sequence[str] = ()
    edition: Edition | None = None
    unknown_prior: float | None = None

    @property
    def class_balance(self) -> float:
        """The exponent of the inverse class frequency that weights the log loss."""
        return 0.5 if self.metric == "macro_f1" else 0

    def get_edition(self, validation: Scores) -> Edition:
        return self.edition or get_edition_from_origin(validation.origin)


@dataclass(frozen=True)
class FitContext:
    """The read-only inputs of `Part.fit`. They reflect the parts that were fitted before.

    Attributes:
        settings: The options of the fit.
        validation: The ensemble's state on the validation observations.
        targets: Class indices, or -1 for an unknown class, `(num_observations,)`.
        groups: Observations with equal values are correlated, `(num_observations,)`.
        candidates: Evaluates the log loss of logits on the validation observations.
        training_counts: Training images, `(num_models, num_classes)`, of the models that report them.
        open_set: Whether the test table may hold unknown classes.
        allow_unknown: Whether a low class probability may cause a rejection. See `Policy.allow_unknown`.
        compute_test_logits: Returns the state of a sample of the test table, or None if there is none.
        compute_resampled_logits: Returns the validation state for each further random draw of the images.
    """

    settings: FitSettings
    validation: ObservationLogits
    targets: np.ndarray
    groups: np.ndarray
    candidates: TopKCandidates
    training_counts: np.ndarray
    open_set: bool
    allow_unknown: bool
    compute_test_logits: Callable[[], ObservationLogits | None]
    compute_resampled_logits: Callable[[], list[ObservationLogits]]

    @property
    def scores(self) -> Scores:
        """The ensemble's per-image validation scores."""
        return self.validation.scores


@dataclass(frozen=True)
class Proposal:
    """A logit adjustment that the fitter enables if it significantly lowers the out-of-fold log loss.

    Attributes:
        part: The adjustment. The fitter sets its weight.
        validation_term: Replaces `part.evidence` on validation, for a part that was fitted on validation labels.
        label: Distinguishes several proposals of one part in the notes.
    """

    part: "LogitAdjustment"
    validation_term: np.ndarray | None = None
    label: str = ""


@dataclass(frozen=True)
class FitResult:
    """The output of `Part.fit`, which the fitter applies to the policy.

    Attributes:
        part: A part to enable unconditionally.
        proposals: Logit adjustments to test, in order. With a generator, rejected terms do not accumulate in memory.
        note: The line for the log and for `Decision.notes`, without the part's name.
        policy_fields: Fields of `Policy` to set.
        unknown_probability: The validation probabilities that later parts are fitted on, `(num_observations,)`.
    """

    part: "Part | None" = None
    proposals: Iterable[Proposal] = ()
    note: str = ""
    policy_fields: Mapping[str, Any] = field(default_factory=dict)
    unknown_probability: np.ndarray | None = None


class Part(StoredModel):
    """One step of a fitted policy. Its fields are its fitted parameters, and are saved with the decision."""

    name: str
    """Identifies the part in `--without`, in the log and in the saved file. A subclass declares a `Literal` default."""

    @classmethod
    def get_name(cls) -> str:
        return cls.model_fields["name"].default

    @classmethod
    def fit(cls, context: FitContext) -> FitResult:
        """Fit the part on the validation observations. It must not modify `context`."""
        raise NotImplementedError

    @classmethod
    def fit_fallback(cls, context: FitContext) -> FitResult:
        """Return what replaces the part when `--without` disables it."""
        return FitResult()

    def apply(self, state: ObservationLogits) -> None:
        """Update `state` in place."""

    def transfer(self, source: ObservationLogits, target: ObservationLogits) -> None:
        """Adapt this part in place from the models of `source` to those of `target`, on the same observations."""


class LogitAdjustment(Part):
    """A part that adds `weight * evidence(state)` to the logits. The weights of all such parts are fitted jointly."""

    allow_negative_weight: ClassVar[bool] = False
    weight: float = 1

    def evidence(self, state: ObservationLogits) -> np.ndarray:
        """Return the additive term on the scale of log probabilities, `(num_observations, num_classes)`."""
        raise NotImplementedError

    def apply(self, state: ObservationLogits) -> None:
        state.logits += np.float32(self.weight) * self.evidence(state)
