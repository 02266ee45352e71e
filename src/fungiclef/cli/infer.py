"""`fungiclef infer`. See docs/inference.md for submissions, and docs/classification.md for individual images."""

import argparse
import time
from pathlib import Path
from typing import Any

import fungiclef
from fungiclef.cli import options
from fungiclef.errors import UserError
from fungiclef.inference.views import TTA_LEVELS

_DEFAULT_SUBMISSION_PATH = Path("submissions/submission.csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ckpt", type=Path, nargs="+", required=True, help="run directories or checkpoint files")
    parser.add_argument(
        "--out",
        type=Path,
        help=f"the submission (default: {_DEFAULT_SUBMISSION_PATH}), or a .csv or .html file for classified images",
    )
    parser.add_argument(
        "--tta",
        choices=TTA_LEVELS,
        type=lambda name: name.replace("center", "centre"),
        help="the test-time augmentation level; default: infer.tta of the model's config",
    )
    parser.add_argument(
        "--minutes", type=options.parse_positive_float, help="a time budget, which limits the number of views"
    )
    decision = parser.add_mutually_exclusive_group()
    decision.add_argument("--decision", type=Path, help="a .decision.json; default: fitted on the validation scores")
    decision.add_argument("--rules", choices=("winner", "entropy"), help="use the 2022 or the 2023 winner's rules")
    parser.add_argument("--batch-size", type=options.parse_positive_int, help="default: chosen for the device")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto")
    parser.add_argument("--unfinished", action="store_true", help="accept a model whose training has not finished")

    options.add_data_arguments(parser, "the data to write a submission for; with images, the training data")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: test, or else the last that exists")
    parser.add_argument("--embeddings", action="store_true", help="include embeddings in the scores file")

    classification = parser.add_argument_group("classifying images")
    classification.add_argument("images", type=Path, nargs="*", help="image files, directories, or a table of images")
    classification.add_argument(
        "--top", type=options.parse_positive_int, default=5, help="the number of classes to list per observation"
    )
    classification.add_argument(
        "--metadata",
        type=options.parse_key_value,
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="date, latitude, longitude, country, substrate, habitat, or one of data.metadata_columns",
    )
    classification.add_argument("--one-observation", action="store_true", help="treat all images as one observation")
    classification.add_argument("--per-folder", action="store_true", help="treat each directory as one observation")


def run_command(args: argparse.Namespace) -> None:
    deadline = args.minutes and time.monotonic() + 60 * args.minutes  # the budget includes loading the models
    args.ckpt, trailing_images = _split_checkpoint_argument(args.ckpt)
    args.images = trailing_images + args.images
    _validate_arguments(args)

    predictor = fungiclef.load(*args.ckpt, decision=args.decision, precision=args.precision, unfinished=args.unfinished)
    predict_options = {"tta": args.tta, "batch_size": args.batch_size, "deadline": deadline}
    if args.images:
        _classify_images(predictor, args, predict_options)
        return
    predictor.submit(
        predictor.open_dataset(args.data, dict(args.set)),
        args.out or _DEFAULT_SUBMISSION_PATH,
        args.split,
        command=args.command,
        rules=args.rules,
        embeddings=args.embeddings,
        **predict_options,
    )


def _validate_arguments(args: argparse.Namespace) -> None:
    if not args.images and not args.data:
        raise UserError("Pass either --data DIR for a submission, or images to classify.")
    if not args.images and (args.metadata or args.one_observation or args.per_folder):
        raise UserError("--metadata, --one-observation and --per-folder apply to images to classify, not to --data.")
    if args.images and args.rules:
        raise UserError("--rules applies to a submission (--data), not to images to classify.")


def _classify_images(
    predictor: "fungiclef.Predictor", args: argparse.Namespace, predict_options: dict[str, Any]
) -> None:
    from fungiclef.inference.classify_output import format_classification, format_summary, write_classification
    from fungiclef.inference.image_table import create_image_table
    from fungiclef.output_paths import CLASSIFICATION_RESULT, prepare_output_path

    dataset = predictor.open_dataset(args.data, dict(args.set)) if args.data else None
    if args.out:
        prepare_output_path(args.out, CLASSIFICATION_RESULT, inputs=args.images, dataset=dataset)
    table = create_image_table(
        args.images,
        metadata=dict(args.metadata),
        one_observation=args.one_observation,
        per_directory=args.per_folder,
        overrides=dict(args.set),
        metadata_columns=predictor.metadata_columns,
    )
    result = predictor.classify(table, args.top, **predict_options)
    if not predictor.runtime.is_main_process:
        return
    if args.out:
        write_classification(result, args.out, dataset, args.ckpt)
    print(format_summary(result, args.out) if args.out else format_classification(result))


def _split_checkpoint_argument(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the checkpoints and the images in `paths`. For `--ckpt RUN image.jpg`, argparse assigns both to --ckpt."""
    checkpoint_paths = paths[:1]
    image_paths = []
    for path in paths[1:]:
        if not path.exists():
            raise UserError(f"There is no run, checkpoint or image at {path}.")
        if _is_checkpoint(path):
            checkpoint_paths.append(path)
        else:
            image_paths.append(path)
    return checkpoint_paths, image_paths


def _is_checkpoint(path: Path) -> bool:
    return path.suffix == ".safetensors" or (path / "model.safetensors").is_file() or (path / "run.json").is_file()
