"""`fungiclef evaluate`. See docs/evaluation.md."""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import fungiclef
from fungiclef.cli import options
from fungiclef.log import redirect_console_to_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="a submission, a scores file or a run")
    parser.add_argument("second", type=Path, nargs="?", metavar="B", help="a second one, for a paired comparison")
    parser.add_argument(
        "--truth",
        type=Path,
        help="a solution file or labeled data; without it, a run is scored on its validation labels, "
        "and a submission's format is validated",
    )
    parser.add_argument("--poison", type=Path, help="poison_status_list.csv, for tracks 2 and 3")
    parser.add_argument("--metric", help="for the interval and the comparison, such as macro_f1 or track3")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_data_arguments(parser, "validate the format against this data's edition, test table and classes")


def run_command(args: argparse.Namespace) -> None:
    with redirect_console_to_stderr() if args.json else nullcontext():
        dataset = options.open_dataset(args) if args.data else None
        report = fungiclef.evaluate(
            args.first, args.second, truth=args.truth, data=dataset, poison=args.poison, metric=args.metric
        )
    print(json.dumps(report, indent=1) if args.json else format_report(report))


def format_report(report: dict[str, Any]) -> str:
    """Format the result of `fungiclef.evaluate`."""
    if "valid" in report:
        return f"Valid: {report['observations']:,} observations, in the format of {', '.join(report['editions'])}."
    comparison = report.get("comparison")
    lines = [f"{'A':18} {comparison['A']}"] if comparison else []
    lines += [f"{'protocol':18} {report['protocol']}", f"{'observations':18} {report['observations']:,}"]
    for name, value in report.items():
        if isinstance(value, float):
            interval = "  (95%: {:.4f} to {:.4f})".format(*report["interval"]) if name == report["metric"] else ""
            lines.append(f"{name:18} {value:.4f}{interval}")
    if comparison:
        low, high = comparison["interval"]
        lines += ["", f"{'B':18} {comparison['B']}"]
        lines.append(
            f"B scores {comparison['score']:.4f}, a difference of {comparison['difference']:+.4f} "
            f"(95%, paired: {low:+.4f} to {high:+.4f}): {comparison['verdict']}."
        )
    return "\n".join(lines)
