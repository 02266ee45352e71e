"""`fungiclef submissions`. See docs/evaluation.md."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from fungiclef.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", type=Path, nargs="*", help="where to search; default: submissions and runs")
    parser.add_argument("--record", nargs=2, metavar=("CSV", "SCORE"), help="store a submission's leaderboard score")
    parser.add_argument("--compare", type=Path, nargs=2, metavar="CSV", help="show how two submissions differ")


def run_command(args: argparse.Namespace) -> None:
    from fungiclef.evaluation.submission import find_recorded_submissions, read_record

    if args.compare:
        _print_comparison(*args.compare)
        return
    default_directories = [Path("submissions"), Path("runs")]
    if args.record:
        path_text, score_text = args.record
        _record_score(Path(path_text), score_text)
        default_directories = [Path(path_text).parent]
    print(f"{'created':19}  {'local estimate':22}  {'leaderboard':11}  submission")
    for path in find_recorded_submissions(args.directories or default_directories):
        print(_format_row(path, read_record(path)))


def _record_score(path: Path, score_text: str) -> None:
    from fungiclef.data.filesystem import parse_split_name
    from fungiclef.evaluation.submission import read_record, read_submission, record_leaderboard_score

    try:
        score = float(score_text)
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise UserError(f"--record expects a finite number as SCORE, not {score_text}.")
    if path.is_file() and not read_record(path):
        # Data discovery skips a file that has a record, so a dataset's table must not get one.
        if path.suffix.lower() != ".csv" or parse_split_name(path.stem):
            raise UserError(f"--record expects a .csv submission whose name is not that of a split, not {path}.")
        read_submission(path)
    record_leaderboard_score(path, score)


def _format_row(path: Path, record: dict[str, Any]) -> str:
    local_score = record.get("local")
    estimate = "{:.3f} ({:.3f}-{:.3f})".format(local_score["score"], *local_score["interval"]) if local_score else "-"
    return f"{record.get('time', '-'):19}  {estimate:22}  {record.get('leaderboard', '-')!s:11}  {path}"


def _print_comparison(first_path: Path, second_path: Path) -> None:
    from fungiclef.evaluation.submission import read_record, read_recorded_class_names, read_submission

    first = read_submission(first_path)
    second = read_submission(second_path)
    # The two submissions may assign different ids to the same class.
    second = replace(second, class_names=second.class_names or read_recorded_class_names(second_path))
    second = second.remap_class_ids(first.class_names or read_recorded_class_names(first_path))
    first_predictions = first.predictions[:, 0]
    second_predictions = second.get_predictions(first.observation_ids, second_path)[:, 0]

    for path, predictions in ((first_path, first_predictions), (second_path, second_predictions)):
        record = read_record(path)
        print(_format_row(path, record))
        print(f"  {(predictions < 0).sum():,} unknown; command: {record.get('command', '?')}")
    difference_count = (first_predictions != second_predictions).sum()
    print(f"They differ on {difference_count:,} of {len(first_predictions):,} observations.")
