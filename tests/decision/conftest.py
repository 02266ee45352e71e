import pytest

from decision_support import sample_labels, simulate_scores
from fungiclef.decision.fitting import FitSettings, fit_decision


@pytest.fixture(scope="session")
def fitted_decision():
    """A decision that was fitted on validation scores with 20% unknowns. Do not modify it."""
    validation = simulate_scores(sample_labels(0, 2000, unknown_fraction=0.2), signal=3, seed=10)
    return fit_decision([validation], FitSettings())


@pytest.fixture(scope="session")
def unseen_scores():
    """An independent table from the validation distribution of `fitted_decision`."""
    return simulate_scores(sample_labels(1, 2000, unknown_fraction=0.2), signal=3, seed=11)
