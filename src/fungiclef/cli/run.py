"""`fungiclef run`. See docs/recipes.md."""

import argparse
import logging
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

import fungiclef
from fungiclef.cli import options
from fungiclef.cli.evaluate import format_report
from fungiclef.errors import UserError

if TYPE_CHECKING:
    from fungiclef.pipeline.runner import RecipeResult

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "positionals",
        nargs="*",
        metavar="DATA_DIR | section.key=value",
        help="the data (default: a synthetic demo), overrides for every model, and overrides such as recipe.cv=true",
    )
    parser.add_argument("--data", type=Path, help="the same as DATA_DIR")
    parser.add_argument("--recipe", help="a name or a YAML file; default: best on a GPU, else best-cpu")
    parser.add_argument("--out", type=Path, help="default: runs/DATA-RECIPE")
    parser.add_argument("--truth", type=Path, help="test labels, to report the score at the end")
    parser.add_argument(
        "--max-minutes", type=options.parse_positive_float, help="pause after this time; the same command resumes"
    )
    options.add_set_argument(parser)


def run_command(args: argparse.Namespace) -> None:
    data_path, overrides = _parse_positionals(args)
    ground_truth_path = args.truth
    if ground_truth_path and not ground_truth_path.exists():
        raise UserError(f"--truth {ground_truth_path} does not exist.")

    from fungiclef.data.dataset import Dataset
    from fungiclef.pipeline.runner import get_default_recipe

    start_time = time.monotonic()
    if data_path:
        recipe = args.recipe or get_default_recipe()
        output_directory = args.out or Path("runs", f"{data_path.resolve().stem}-{Path(recipe).stem}")
    else:
        recipe = args.recipe or "demo"
        output_directory = args.out or Path("runs", "demo")
        data_path, ground_truth_path = _generate_demo_data(output_directory)

    logger.info("Recipe %s", recipe)
    dataset = Dataset(data_path, dict(args.set))
    result = fungiclef.run_recipe(
        recipe,
        data=dataset,
        out=output_directory,
        overrides=overrides,
        truth=ground_truth_path,
        max_minutes=args.max_minutes,
    )
    if ground_truth_path:
        report = fungiclef.evaluate(result.submission, truth=ground_truth_path, data=dataset)
        print(f"\nAgainst {ground_truth_path}:\n{format_report(report)}")
    _print_result(result, elapsed_minutes=(time.monotonic() - start_time) / 60)
    if dataset.inference_split != "test":
        logger.warning(
            "There is no test table, so the submission covers the %s table. The models and the decision have seen "
            "its labels, so only the local estimate is valid.",
            dataset.inference_split,
        )


def _parse_positionals(args: argparse.Namespace) -> tuple[Path | None, list[str]]:
    """Return the data path, if there is one, and the overrides."""
    overrides = [text for text in args.positionals if re.match(r"[\w.]+=", text) and not Path(text).exists()]
    data_paths = [Path(text) for text in args.positionals if text not in overrides]
    if args.data:
        data_paths.append(args.data)
    if len(data_paths) > 1:
        raise UserError(f"Expected one data directory, got {len(data_paths)}: {', '.join(map(str, data_paths))}.")
    return (data_paths[0] if data_paths else None), overrides


def _generate_demo_data(output_directory: Path) -> tuple[Path, Path]:
    """Generate the synthetic dataset, and return its directory and its solution file."""
    from fungiclef.data.synthetic import SOLUTION_FILENAME, generate_synthetic_dataset
    from fungiclef.output_paths import DEMO_DATA, DEMO_MARKER, RECIPE_OUTPUT, prepare_output_path

    logger.info("No data was given, so the demo runs. Its images are synthetic: the score does not reflect real fungi.")
    data_directory = output_directory / "data"
    prepare_output_path(output_directory, RECIPE_OUTPUT)
    prepare_output_path(data_directory, DEMO_DATA)
    (data_directory / DEMO_MARKER).touch()  # lets the same command complete an interrupted dataset
    generate_synthetic_dataset(data_directory)
    return data_directory, data_directory / SOLUTION_FILENAME


def _print_result(result: "RecipeResult", elapsed_minutes: float) -> None:
    print(f"\nDone in {elapsed_minutes:.1f} minutes.")
    outputs = {
        "submission": result.submission,
        "models and decision": result.export,
        "overlap report": result.report,
        "local estimate": result.local_estimate,
    }
    for name, value in outputs.items():
        print(f"  {name:20} {value or 'none (too little validation data)'}")
