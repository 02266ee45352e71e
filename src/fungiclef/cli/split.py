"""`fungiclef split`."""

import argparse
from pathlib import Path

import fungiclef
from fungiclef.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data_arguments(parser, "the data to split", required=True)
    parser.add_argument("--out", type=Path, required=True, help="the .csv file to write")
    options.add_split_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    fungiclef.split(options.open_dataset(args), folds=args.folds, unknown_share=args.unknown_share, out=args.out)
