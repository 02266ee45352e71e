"""`fungiclef train`. See docs/training.md."""

import argparse
from pathlib import Path

import fungiclef
from fungiclef.cli import options
from fungiclef.cli.runs import format_leaderboard


class _ListSettingsAction(argparse.Action):
    """Print all config keys and exit. Like --help, it does not need the required arguments."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from fungiclef.config.loading import describe_fields
        from fungiclef.config.schema import Config

        for key, description in describe_fields(Config):
            print(f"{key:32} {description}")
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file, or the name of a built-in config")
    options.add_data_arguments(
        parser, "a competition's directory, a directory with one subdirectory per class, or a CSV file", required=True
    )
    parser.add_argument("--out", type=Path, required=True, help="the run directory; an interrupted run in it resumes")
    parser.add_argument("--cv", action="store_true", help="train one model for each of data.folds folds")
    parser.add_argument(
        "--sweep",
        type=options.parse_key_value,
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="train one run under --out per value, and rank them; repeat it for a grid search",
    )
    parser.add_argument("--settings", action=_ListSettingsAction, nargs=0, help="list every setting and its default")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")


def run_command(args: argparse.Namespace) -> None:
    from fungiclef.config.loading import find_config_file, load_config, parse_overrides
    from fungiclef.config.schema import Config

    overrides = parse_overrides(args.overrides) | {f"data.overrides.{key}": value for key, value in args.set}
    config = load_config(Config, find_config_file(args.config), overrides)  # fails before the slow import of torch
    if not args.sweep:
        fungiclef.train(config, data=args.data, out=args.out, cv=args.cv)
        return
    values: dict[str, list[object]] = {}
    for key, text in args.sweep:
        values.setdefault(key, []).extend(parse_overrides([f"{key}=[{text}]"])[key])
    table = fungiclef.sweep(config, values, data=args.data, out=args.out, cv=args.cv)
    print(f"\n{format_leaderboard(table, show_all_settings=args.verbose)}")
