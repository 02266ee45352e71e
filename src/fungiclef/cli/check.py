"""`fungiclef check`. See docs/data.md."""

import argparse
import logging
from pathlib import Path

from fungiclef.cli import options
from fungiclef.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, nargs="?", metavar="DIR", help="the data to check")
    options.add_data_arguments(parser, "the same as DIR")
    parser.add_argument("--out", type=Path, metavar="HTML", help="write a page with class sizes, images and problems")
    parser.add_argument("--config", help="the training config whose augmentation the page shows")


def run_command(args: argparse.Namespace) -> None:
    from fungiclef.data.checks import check_dataset
    from fungiclef.data.dataset import Dataset
    from fungiclef.output_paths import DATA_PAGE, prepare_output_path

    location = args.directory or args.data
    if not location:
        raise UserError("Pass the data directory to check, as DIR or --data.")
    if args.config and not args.out:
        raise UserError("--config only affects the HTML page, so it requires --out page.html.")

    dataset = Dataset(location, dict(args.set))
    if args.out:
        prepare_output_path(args.out, DATA_PAGE, inputs=[args.config], dataset=dataset)
    result = check_dataset(dataset)
    if args.out:
        from fungiclef.reports.data_page import write_data_page  # slow to import

        write_data_page(dataset, result, args.out, args.config)
        logger.info("Wrote %s", args.out)
    result.log()
    result.raise_for_errors()
    logger.info("The data is usable.")
