"""Measure the memory of a whole recipe at the size of the 2022 edition, with tiny images and tiny networks."""

import argparse
import tempfile
from pathlib import Path

from harness import evaluate_submission, generate_input, print_header, print_row, run_fungiclef

RECIPE = """
models:
  - {config: demo_convnext, name: probe, set: ["probe.heads=[prototypes,projection]", data.train_on_val=true]}
  - {config: demo_convnext, name: tuned, set: [data.fold=0, train.epochs=1, train.batch_size=256, train.lr=4e-3]}
set: [data.image_size=32, data.unknown_share=0.1, infer.tta=centre, augment.min_crop_area=0.9, augment.flip=0]
second_round: {balanced: true}
"""


def run_rehearsal(work_directory, labeled_count, test_count):
    data_directory = work_directory / "data"
    output_directory = work_directory / "out"
    recipe_path = work_directory / "recipe.yaml"
    if not (data_directory / "solution.csv").exists():
        generate_input("competition", data_directory, labeled_count, test_count)
    recipe_path.write_text(RECIPE)
    arguments = ["run", data_directory, "--recipe", recipe_path, "--out", output_directory]
    result = run_fungiclef(*arguments, FUNGICLEF_CACHE=work_directory / "cache")
    print(result.stdout)
    macro_f1 = evaluate_submission(output_directory / "submission.csv", data_directory / "solution.csv")["macro_f1"]
    print_header("labeled images", "test images", "minutes", "peak GB", "macro-F1")
    cells = f"{result.seconds / 60:.1f}", f"{result.peak_gb:.1f}", f"{macro_f1:.3f}"
    print_row(f"{labeled_count:,}", f"{test_count:,}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labeled", type=int, default=296_000)
    parser.add_argument("--test", type=int, default=118_676)
    parser.add_argument("--work", type=Path, help="a directory that keeps all files; default: a temporary one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_rehearsal(args.work or Path(temporary_directory), args.labeled, args.test)


if __name__ == "__main__":
    main()
