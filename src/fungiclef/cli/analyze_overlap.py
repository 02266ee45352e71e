"""`fungiclef analyze-overlap`. See docs/overlap.md."""

import argparse
import logging
from pathlib import Path
from typing import Any

from fungiclef.cli import options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", type=Path, nargs="+", help="run directories or .npz scores files")
    parser.add_argument("--out", type=Path, default=Path("runs/overlap"), help="the report's directory")
    parser.add_argument("--per", choices=("photo", "observation"), default="photo", help="the unit of analysis")
    parser.add_argument("--truth", type=Path, help="labels by observation or image, which replace those in the scores")
    parser.add_argument("--methods", nargs="+", metavar="NAME", help="each file's method; default: from its config")
    parser.add_argument("--corrected", type=Path, metavar="CSV", help="corrected labels, as exported by the report")
    parser.add_argument("--second", type=Path, nargs="+", metavar="NPZ", help="the same models on a second test set")
    parser.add_argument("--second-truth", type=Path, metavar="CSV", help="the labels of --second, if it has none")
    parser.add_argument("--tags", type=Path, metavar="CSV", help="error categories, as exported by the report")
    parser.add_argument(
        "--gallery",
        type=options.parse_positive_int,
        default=100,
        help="the maximum number of hard images, and of suspected label errors, to show",
    )
    options.add_data_arguments(parser, "the data, for images and metadata priors; default: that of the scores")


def run_command(args: argparse.Namespace) -> None:
    from fungiclef.reports.overlap_report import write_overlap_report

    summary = write_overlap_report(
        args.scores,
        args.out,
        per=args.per,
        truth=args.truth,
        methods=args.methods,
        corrected=args.corrected,
        second=args.second,
        second_truth=args.second_truth,
        tags=args.tags,
        gallery=args.gallery,
        data=args.data,
        overrides=dict(args.set),
    )
    _print_summary(summary, unit="image" if args.per == "photo" else args.per)


def _print_summary(summary: dict[str, Any], unit: str) -> None:
    advice = summary["advice"]
    for note in summary["notes"]:
        print(note)
    if advice["data_warning"]:
        logger.warning("%s", advice["data_warning"])
    print(advice["verdict"])
    for command in advice["commands"]:
        print(f"  {command}")
    if advice["caveat"]:
        print(f"  {advice['caveat']}")
    hard_count = summary["overlap_counts"][0]
    item_count = summary["items"]
    print(
        f"Hard {unit}s, which every model misclassifies: "
        f"{hard_count:,} of {item_count:,} ({hard_count / item_count:.1%})."
    )
    logger.info("Wrote %s", summary["page"])
