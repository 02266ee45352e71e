import pandas as pd
import pytest

from fungiclef.cli.runs import format_leaderboard

TERMINAL_WIDTH = 80


@pytest.fixture(autouse=True)
def terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", str(TERMINAL_WIDTH))


def create_leaderboard(settings):
    """Return the leaderboard of three runs. `settings` maps each key to one value per run."""
    columns = {"run": list("abc"), "score": 0.5, "low": 0.4, "high": 0.6, "observations": 9, "minutes": 1.0}
    table = pd.DataFrame(columns | {"finished": True, "code": None, "group": 0} | settings)
    table.attrs = {"metric": "macro_f1", "protocol": "closed-set", "note": ""}
    return table


def test_few_settings_form_the_last_column():
    rows = format_leaderboard(create_leaderboard({"train.lr": [0.1, 0.2, 0.3]})).splitlines()[1:4]
    assert [row.split()[0] for row in rows] == list("abc")
    assert [row.split()[-1] for row in rows] == ["train.lr=0.1", "train.lr=0.2", "train.lr=0.3"]


@pytest.mark.parametrize("show_all_settings", [False, True])
def test_many_settings_fit_the_terminal_and_start_with_the_rarest(show_all_settings):
    settings = {f"model.option_{index}": ["x", "y", "y"] for index in range(30)} | {"train.freeze": [0, 0.5, 0.8]}
    text = format_leaderboard(create_leaderboard(settings), show_all_settings)
    assert max(map(len, text.splitlines())) <= TERMINAL_WIDTH
    assert "train.freeze=0.5" in text
    assert "train.freeze=0.8" in text
    assert ("model.option_29=y" in text) == show_all_settings


def test_groups_are_separated_by_a_blank_line():
    lines = format_leaderboard(create_leaderboard({"group": [0, 0, 1]})).splitlines()[1:5]
    assert [line[:1] for line in lines] == ["a", "b", "", "c"]
