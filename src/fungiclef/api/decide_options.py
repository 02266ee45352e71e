"""The options of `fungiclef.decide`, which are also the flags of postprocess.py and a recipe's `postprocess` keys.

Each base class is one group in `--help`, and each field's docstring is its help text.
"""

from pathlib import Path
from typing import Any, Literal

from fungiclef.config.schema import Fraction, StrictModel


class GeneralOptions(StrictModel):
    """Options for every kind of decision."""

    edition: str | None = None
    """The edition whose submission format is written. Default: that of the scores, else 2022."""
    reject_share: Fraction | None = None
    """The fraction of observations to predict as unknown. Default: fitted, else 0.025."""
    poison: Path | None = None
    """A poison list, such as poison_status_list.csv. It replaces the lists in the scores."""


class FitOptions(StrictModel):
    """Options for a fitted decision."""

    metric: str | None = None
    """The metric to optimize, such as macro_f1 or track3. Default: that of the edition."""
    without: list[str] = []
    """The parts to disable, by the names in the fit's notes."""


class RuleOptions(StrictModel):
    """Options for rule-based decisions. Omitted constants are derived from the scores."""

    rules: Literal["winner", "entropy"] | None = None
    """winner (2022; the default without validation scores) or entropy (2023)."""
    threshold: float | None = None
    """The mean max logit above which an observation is known. The 2022 winner used 9.8."""
    slack: float | None = None
    """The reduction of the threshold for hard-tail classes. The winner used 0.7."""
    margin: float | None = None
    """The largest logit gap to the top class at which a hard-tail class replaces it. The winner used 1.2."""
    single_photo_level: float | None = None
    """The logit above which a single image determines its observation's class. The winner used 15."""
    hard_tail: list[int] | None = None
    """The ids of the hard-tail classes. An empty list disables their rules."""


class PseudoLabelOptions(StrictModel):
    """Options for pseudo-labels."""

    pseudo_labels: Path | None = None
    """A CSV file to write the most confident predictions to."""
    pseudo_share: Fraction = 0.5
    """The fraction of observations to pseudo-label. Default: 0.5."""
    pseudo_balanced: bool = False
    """Select that fraction within each class."""


class DecideOptions(PseudoLabelOptions, RuleOptions, FitOptions, GeneralOptions):
    """All options of `fungiclef.decide`."""

    @property
    def winner_constants(self) -> dict[str, Any]:
        """The constants of the winner's rules that are set."""
        return self.model_dump(include=RuleOptions.model_fields.keys() - {"rules"}, exclude_none=True)

    @property
    def uses_rules(self) -> bool:
        return bool(self.rules or self.winner_constants)

    @property
    def has_fit_options(self) -> bool:
        return bool(self.metric or self.without)
