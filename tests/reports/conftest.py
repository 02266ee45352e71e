import pytest

from fungiclef.competition.editions import DEFAULT_EDITION, get_edition
from fungiclef.reports.recommendation import Candidate, Recommendation


@pytest.fixture
def stub_recommendation(monkeypatch):
    """Recommend the top-ranked model without fitting a decision, which dominates the run time of a report."""

    def recommend_top_model(comparison, model_ranking):
        return Recommendation(
            edition=get_edition(DEFAULT_EDITION),
            observation_count=len(comparison.reference.observations),
            is_fitted=False,
            is_validation=True,
            single_models=[Candidate(model_ranking[:1], score=0.5)],
        )

    monkeypatch.setattr("fungiclef.reports.overlap_report.recommend_submission", recommend_top_model)
