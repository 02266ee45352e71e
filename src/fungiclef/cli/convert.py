"""`fungiclef convert`. See docs/models.md."""

import argparse
import logging
from pathlib import Path

from fungiclef.cli import options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", type=Path, help="a MetaFormer or ConvNeXt fine-tuned by the 2022 winner's code")
    parser.add_argument(
        "--classes",
        type=Path,
        required=True,
        help="a table with class_id and scientificName, preferably the training table",
    )
    parser.add_argument(
        "--vocabularies", type=Path, help="for a MetaFormer: JSON with the lists countryCode, Substrate and Habitat"
    )
    parser.add_argument(
        "--image-size",
        type=options.parse_positive_int,
        help="default: inferred from a MetaFormer's weights, and 384 for a ConvNeXt",
    )
    parser.add_argument("--out", type=Path, required=True, help="a directory or a .safetensors file")


def run_command(args: argparse.Namespace) -> None:
    from fungiclef.checkpoints.checkpoint import Checkpoint
    from fungiclef.checkpoints.convert import convert_checkpoint
    from fungiclef.output_paths import CONVERTED_CHECKPOINT, prepare_checkpoint_path

    input_paths = [args.weights, args.classes, args.vocabularies]
    output_path = prepare_checkpoint_path(args.out, CONVERTED_CHECKPOINT, input_paths)
    model = convert_checkpoint(args.weights, args.classes, args.vocabularies, args.image_size)
    Checkpoint.from_model(model, args.out.stem).save(output_path)
    logger.info(
        f"Wrote {output_path}: {model.config.model.backbone} at {model.config.data.image_size} px, "
        f"{len(model.classes):,} classes, metadata: {', '.join(model.metadata_encoder.groups) or 'none'}"
    )
    logger.info("Pass it to infer.py as --ckpt, or fine-tune it with model.init.")
