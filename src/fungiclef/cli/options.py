"""Arguments and argument types that several commands have in common."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fungiclef.data.dataset import Dataset


def add_set_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=parse_key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="specify a column, table or directory: label=taxon, test_table=t.csv, train_photos=jpg, edition=2023",
    )


def add_data_arguments(parser: argparse.ArgumentParser, help_text: str, required: bool = False) -> None:
    """Add --data and --set."""
    parser.add_argument("--data", type=Path, required=required, help=help_text)
    add_set_argument(parser)


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folds", type=parse_positive_int, default=5, help="as data.folds in training")
    parser.add_argument("--unknown-share", type=parse_fraction, default=0, help="as data.unknown_share in training")


def open_dataset(args: argparse.Namespace) -> "Dataset":
    """Return the dataset that --data and --set specify."""
    from fungiclef.data.dataset import Dataset

    return Dataset(args.data, dict(args.set))


def parse_fraction(text: str) -> float:
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, got {text}")
    return value


def parse_positive_float(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number above 0, got {text}")
    return value


def parse_positive_int(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"expected an integer above 0, got {text}")
    return value


def parse_key_value(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text}")
    return key, value
