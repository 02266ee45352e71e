"""Time every command as a whole process, on a small input and on a large one."""

import argparse
import tempfile
from pathlib import Path

from harness import generate_input, print_header, print_row, run_fungiclef

SCORED_IMAGE_COUNTS = (1000, 118_676)
TRAIN_ARGUMENTS = [
    "--config",
    "convnext_tiny_384",
    "model.pretrained=false",
    "train.epochs=1",
    "data.train_on_val=true",
]


def time_command(title, *arguments, **environment):
    result = run_fungiclef(*arguments, **environment)
    print_row(title, f"{result.seconds:.1f}", f"{result.peak_gb:.2f}")


def time_image_commands(work_directory, source_directory):
    datasets = {
        count: generate_input("camera", work_directory / str(count), count, source_directory)
        for count in (16, 130, 1040, 296_000)
    }
    runs = {count: work_directory / f"run-{count}" for count in (16, 130)}
    for count in (16, 1040):
        time_command(f"`check`, {2 * count:,} images", "check", datasets[count])
    for count, run in runs.items():
        arguments = [*TRAIN_ARGUMENTS, "--data", datasets[count], "--out", run]
        title = f"`train`, ConvNeXt-T at 384 px, {count} images"
        time_command(title, "train", *arguments, FUNGICLEF_CACHE=work_directory / "cache")
    time_command("`split`, 592,000 images", "split", "--data", datasets[296_000], "--out", work_directory / "split.csv")
    time_command("`infer`, that model, one image", "infer", "--ckpt", runs[16], datasets[16] / "0.jpg")
    for count in (16, 1040):
        arguments = ["--ckpt", runs[16], "--data", datasets[count], "--out", work_directory / f"{count}.csv"]
        time_command(f"`infer`, {count:,} images, center crop", "infer", *arguments, "--tta", "centre")
    time_command("`export`, two such models", "export", "--ckpt", *runs.values(), "--out", work_directory / "export")


def time_scores_commands(work_directory):
    for image_count in SCORED_IMAGE_COUNTS:
        directory = generate_input("scores", work_directory / f"scores-{image_count}", 3, image_count)
        paths = sorted(directory.glob("*.npz"))
        ensemble_path = directory / "ensemble.npz"
        rules_path = directory / "rules.csv"
        fitted_path = directory / "fitted.csv"
        time_command(f"`ensemble`, 3 files of {image_count:,} x 1,604", "ensemble", *paths, "--out", ensemble_path)
        time_command("`postprocess`, their mean", "postprocess", ensemble_path, "--out", rules_path)
        time_command("`postprocess --fit`, the 3 files", "postprocess", *paths, "--fit", *paths, "--out", fitted_path)
        time_command("`evaluate`, comparing the two", "evaluate", rules_path, fitted_path, "--truth", rules_path)
        time_command("`submissions`", "submissions", directory)
    for model_count, image_count in ((3, 1000), (10, 30_000)):
        directory = generate_input("scores", work_directory / f"{model_count}-models", model_count, image_count)
        title = f"`analyze-overlap`, {model_count} files of {image_count:,} x 1,604"
        time_command(title, "analyze-overlap", *sorted(directory.glob("*.npz")), "--out", work_directory / "report")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a directory of camera JPEGs; without it, only scores are timed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_header("command", "seconds", "peak GB")
        time_command("`train --help`", "train", "--help")
        if args.images:
            time_image_commands(Path(temporary_directory), args.images)
        time_scores_commands(Path(temporary_directory))


if __name__ == "__main__":
    main()
