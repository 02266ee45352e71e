"""`fungiclef export`. See docs/inference.md."""

import argparse
from pathlib import Path

import fungiclef


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ckpt", type=Path, nargs="+", required=True, help="run directories or checkpoint files")
    parser.add_argument("--decision", type=Path, help="the .decision.json beside a submission of these models")
    parser.add_argument("--weights", type=float, nargs="+", help="ensemble weights, which replace the decision's")
    parser.add_argument("--edition", help="2024 also writes the script and packages of that edition's code submission")
    parser.add_argument("--out", type=Path, required=True, help="a directory or a .safetensors file")


def run_command(args: argparse.Namespace) -> None:
    predictor = fungiclef.load(*args.ckpt, decision=args.decision, weights=args.weights)
    predictor.export(args.out, args.edition)
