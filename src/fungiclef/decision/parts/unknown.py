"""The probability that an observation is of a species that training never saw."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.special import expit

from fungiclef.decision.parts.base import Beliefs, Part
from fungiclef.decision.rejection import MAX_UNKNOWN_PROBABILITY, REJECT_SHARE
from fungiclef.decision.unknowns.calibrator import OpenSetCalibrator
from fungiclef.decision.unknowns.examples import Examples

if TYPE_CHECKING:
    from fungiclef.decision.fit import Fit

_UNKNOWNS_TO_FIT = 10


class Unknown(Part):
    """Applies an `OpenSetCalibrator`. Switched off, a fixed share of a table is rejected."""

    name: Literal["unknown"] = "unknown"
    calibrator: OpenSetCalibrator

    @classmethod
    def fit(cls, fit: "Fit") -> None:
        if not fit.policy.open_set:
            fit.note(cls, "off, as the data set is closed")
            return
        if fit.policy.metric == "recall_at_5":
            fit.note(cls, "off, as recall@5 has no unknown species")
            return
        simulated = (fit.truth < 0).sum() < _UNKNOWNS_TO_FIT
        examples = (Examples.simulated if simulated else Examples.held_out)(fit.beliefs, fit.truth, fit.groups)
        auroc, standard_error = OpenSetCalibrator.cross_validate(examples)
        is_on = auroc - 0.5 > standard_error
        measured = f"AUROC {auroc:.3f} ± {standard_error:.3f} on {'simulated' if simulated else 'held-out'} unknowns"
        if simulated and not is_on:
            fit.note(cls, f"off ({measured})")
            cls.leave_off(fit)
            return
        calibrator = OpenSetCalibrator.fit(examples if is_on else replace(examples, scores={}))
        part = cls(calibrator=calibrator)
        part.apply(fit.beliefs)  # before it is adapted to the test table, since later parts are judged on validation
        if calibrator.coefficients:
            class_count = len(fit.policy.class_ids)
            counts = [member.class_counts for member in fit.members if member.class_counts is not None]
            test = fit.policy.beliefs(fit.test).score_inputs if fit.test else None
            mixture = calibrator.adapt(examples, np.reshape(counts, (-1, class_count)), test)
            verdict = f"on, from {', '.join(calibrator.coefficients)} ({measured})"
            if mixture.closed_set_probability > 0.5:
                fit.policy.max_unknown_probability = MAX_UNKNOWN_PROBABILITY
                verdict += "; the table to answer appears to have no unknowns"
            elif test:
                verdict += f"; about {mixture.unknown_share:.0%} of the table to answer is unknown"
        else:
            prior = expit(calibrator.intercept)
            verdict = f"off ({measured}), so each observation is unknown with a probability of {prior:.2f}"
        if fit.settings.unknown_prior is not None:
            calibrator.set_prior(examples, fit.settings.unknown_prior)
        fit.policy.parts.append(part)
        fit.note(cls, verdict)

    @classmethod
    def leave_off(cls, fit: "Fit") -> None:
        if fit.policy.may_reject and fit.policy.metric == "macro_f1":
            fit.policy.reject_share = REJECT_SHARE

    def apply(self, beliefs: Beliefs) -> None:
        beliefs.unknown_probability = self.calibrator.predict_proba(beliefs.score_inputs)

    def carry_over(self, before: Beliefs, after: Beliefs) -> None:
        self.calibrator.transfer(before.score_inputs, after.score_inputs)
