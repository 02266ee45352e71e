"""`fungiclef ensemble`. See docs/decisions.md."""

import argparse
from pathlib import Path

import fungiclef


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", type=Path, nargs="+", help=".npz scores files, or runs that contain a test.npz")
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument("--method", default="logits", help="what to average: logits, probabilities or vote")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--weights", type=float, nargs="+", help="one per scores file")
    mode.add_argument("--fit", type=Path, nargs="+", metavar="VAL", help="fit the weights on each model's val.npz")
    mode.add_argument("--folds", action="store_true", help="concatenate the val.npz files of several folds")


def run_command(args: argparse.Namespace) -> None:
    fungiclef.ensemble(
        args.scores, weights=args.weights, fit=args.fit, method=args.method, folds=args.folds, out=args.out
    )
