"""`fungiclef import`."""

import argparse
from pathlib import Path

import fungiclef
from fungiclef.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = "logits or probabilities in .npy, .npz or CSV files"
    parser.add_argument("--val", type=Path, nargs="+", default=[], help=f"validation {formats}; several are the folds")
    parser.add_argument("--test", type=Path, nargs="+", default=[], help=f"test {formats}; several are averaged")
    options.add_data_arguments(parser, "the data that the predictions belong to", required=True)
    parser.add_argument("--out", type=Path, required=True, help="the directory of the new run")
    options.add_split_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    fungiclef.import_scores(
        data=options.open_dataset(args),
        out=args.out,
        val=args.val,
        test=args.test,
        folds=args.folds,
        unknown_share=args.unknown_share,
    )
