"""The flags of postprocess.py are generated from `DecideOptions`."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from fungiclef.api.decide_options import DecideOptions
from fungiclef.errors import UserError
from support import run_command


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--reject-share 0.1 --threshold -1.5", {"reject_share": 0.1, "threshold": -1.5}),
        ("--hard-tail", {"hard_tail": []}),
        ("--hard-tail 3 4 --hard-tail 5", {"hard_tail": [3, 4, 5]}),
        ("--without weights priors", {"without": ["weights", "priors"]}),
        ("--pseudo-labels p.csv --pseudo-balanced", {"pseudo_labels": Path("p.csv"), "pseudo_balanced": True}),
    ],
)
def test_flags_are_parsed_into_options(flags, expected, monkeypatch):
    decide = Mock()
    monkeypatch.setattr("fungiclef.api.decide.decide", decide)
    run_command("postprocess", "scores.npz", *flags.split())
    options = {name: value for name, value in decide.call_args.kwargs.items() if name in DecideOptions.model_fields}
    assert DecideOptions(**options) == DecideOptions(**expected)


@pytest.mark.parametrize(
    ("flags", "parameter"),
    [
        ("--reject-share 2", "reject_share"),
        ("--slack much", "slack"),
        ("--rules other", "rules"),
        ("--rules entropy --slack 1", "--slack"),
        ("--rules winner --fit val.npz", "--fit"),
        ("--via first.npz", "--via"),
        ("--metric track3 --val val.npz", "--metric"),
    ],
)
def test_invalid_flags_are_rejected(flags, parameter):
    with pytest.raises(UserError, match=parameter):
        run_command("postprocess", "scores.npz", *flags.split())
