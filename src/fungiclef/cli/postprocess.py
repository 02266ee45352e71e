"""`fungiclef postprocess`. See docs/decisions.md."""

import argparse
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

import fungiclef
from fungiclef.api.decide_options import DecideOptions, FitOptions, GeneralOptions, PseudoLabelOptions, RuleOptions
from fungiclef.cli import options

_OPTION_GROUPS: dict[str, type[BaseModel]] = {
    "all decisions": GeneralOptions,
    "fitted decisions": FitOptions,
    "rule-based decisions (omitted constants are derived from the scores)": RuleOptions,
    "pseudo-labels": PseudoLabelOptions,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", type=Path, nargs="+", help=".npz scores files, or runs that contain a test.npz")
    parser.add_argument("--out", type=Path, default=Path("submissions/submission.csv"), help="the submission to write")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--fit", type=Path, nargs="+", metavar="VAL", help="each model's val.npz; default: those in the runs"
    )
    source.add_argument("--decision", type=Path, help="apply a saved .decision.json")
    source.add_argument("--val", type=Path, help="validation scores, for the histogram and a local score of the rules")
    parser.add_argument(
        "--via",
        type=Path,
        nargs="+",
        metavar="NPZ",
        help="with --fit, for a second round: the first round's scores of the same images",
    )
    options.add_data_arguments(parser, "the training data, for the metadata priors; default: that of the scores")

    for title, schema in _OPTION_GROUPS.items():
        group = parser.add_argument_group(title)
        for name, field in schema.model_fields.items():
            group.add_argument(f"--{name.replace('_', '-')}", help=field.description, **_get_argparse_options(field))


def run_command(args: argparse.Namespace) -> None:
    decide_options = {
        name: value for name, value in vars(args).items() if name in DecideOptions.model_fields and value is not None
    }
    fungiclef.decide(
        args.scores,
        fit=args.fit,
        via=args.via,
        decision=args.decision,
        val=args.val,
        data=options.open_dataset(args) if args.data else None,
        out=args.out,
        command=args.command,
        **decide_options,
    )


def _get_argparse_options(field: FieldInfo) -> dict[str, Any]:
    """Return the arity of a field's flag. Values stay strings, which `DecideOptions` parses and validates."""
    if field.annotation is bool:
        return {"action": "store_true"}
    if list in map(get_origin, (field.annotation, *get_args(field.annotation))):
        return {"nargs": "*" if field.default is None else "+"}  # an empty list is meaningful unless it is the default
    return {}
