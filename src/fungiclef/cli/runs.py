"""`fungiclef runs`. See docs/training.md."""

import argparse
import json
import math
import shutil
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fungiclef

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_TERMINAL_SIZE = (120, 24)
_SETTINGS_INDENT = "    "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", type=Path, nargs="*", help="where to search for runs; default: runs")
    parser.add_argument("--metric", help="the ranking metric; default: macro_f1, or recall_at_5 for the 2025 edition")


def run_command(args: argparse.Namespace) -> None:
    table = fungiclef.leaderboard(args.directories or "runs", args.metric)
    print(format_leaderboard(table, show_all_settings=args.verbose))


def format_leaderboard(table: "pd.DataFrame", show_all_settings: bool = False) -> str:
    """Format the result of `fungiclef.leaderboard` for the terminal's width.

    The settings that differ between the runs form the last column if they fit. Otherwise they follow each row, either
    truncated to one line or, with `show_all_settings`, wrapped.
    """
    max_width = shutil.get_terminal_size(_DEFAULT_TERMINAL_SIZE).columns
    name_width = table["run"].str.len().max()
    header = f"{'run':{name_width}}  {table.attrs['metric']:>11}  {'95% interval':14}  observations  minutes"
    rows = [_format_row(row, name_width) for row in table.to_dict("records")]
    settings_by_run = _format_settings(table)

    lines = [f"{header}  settings"]
    single_lines = [
        f"{row}  {' '.join(settings)}".rstrip() for row, settings in zip(rows, settings_by_run, strict=True)
    ]
    fits_terminal = max(map(len, lines + single_lines)) <= max_width
    if not fits_terminal:
        lines = [header]
    starts_group = table["group"].diff().fillna(0).ne(0).tolist()
    for index, settings in enumerate(settings_by_run):
        if starts_group[index]:
            lines.append("")
        if fits_terminal:
            lines.append(single_lines[index])
        else:
            lines += [rows[index], *_wrap_settings(settings, max_width, show_all_settings)]

    protocol = f"Scores are {table.attrs['protocol']} validation metrics: per observation, without a decision."
    note = table.attrs["note"] or "They are computed on the validation observations common to all runs."
    return "\n".join([*lines, *textwrap.wrap(protocol, max_width), *textwrap.wrap(note, max_width)])


def _format_row(row: dict[str, Any], name_width: int) -> str:
    score = f"{row['score']:11.4f}  {row['low']:.3f} to {row['high']:.3f}" if row["observations"] else "-".rjust(11)
    minutes = "-" if math.isnan(row["minutes"]) else f"{row['minutes']:.1f}"
    return f"{row['run']:{name_width}}  {score:27}  {row['observations']:12,}  {minutes:>7}"


def _format_settings(table: "pd.DataFrame") -> list[list[str]]:
    """Return each run's differing settings as overrides. The rarest values come first, because they identify it."""
    keys = [column for column in table if "." in column]
    if table["code"].nunique() > 1:
        keys.append("code")
    rows = table.to_dict("records")
    settings_by_run = [[f"{key}={_format_value(row[key])}" for key in keys if not _is_nan(row[key])] for row in rows]
    run_counts = Counter(setting for settings in settings_by_run for setting in settings)
    return [
        ([] if row["finished"] else ["(unfinished)"]) + sorted(settings, key=run_counts.__getitem__)
        for row, settings in zip(rows, settings_by_run, strict=True)
    ]


def _wrap_settings(settings: list[str], max_width: int, show_all_settings: bool) -> list[str]:
    return textwrap.wrap(
        " ".join(settings),
        max_width,
        initial_indent=_SETTINGS_INDENT,
        subsequent_indent=_SETTINGS_INDENT,
        break_on_hyphens=False,
        max_lines=None if show_all_settings else 1,
        placeholder=" ... (--verbose)",
    )


def _is_nan(value: object) -> bool:
    """Return True for NaN, which marks a setting that a run does not have. None is a valid value."""
    return isinstance(value, float) and math.isnan(value)


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")
