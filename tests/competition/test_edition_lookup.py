import pytest

from fungiclef.competition.editions import get_edition, get_edition_from_origin


def test_2024_metric_includes_poison_cost():
    assert get_edition("2024").metric == "track3"


@pytest.mark.parametrize(
    ("origin", "name", "expected"),
    [
        ({}, None, ("2022", True)),
        ({"edition": "2025"}, None, ("2025", False)),
        ({"edition": "plain", "open_set": False}, "2023", ("2023", False)),
        ({"edition": "plain", "open_set": True}, "2025", ("2025", False)),
        ({"edition": "kaggle", "open_set": True}, "kaggle", ("kaggle", True)),
    ],
)
def test_edition_from_origin(origin, name, expected):
    edition = get_edition_from_origin(origin, name)
    assert (edition.name, edition.open_set) == expected
