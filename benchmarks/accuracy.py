"""Compare the default CPU recipe with the winners' methods. Each recipe runs whole, from an empty cache."""

import argparse
import json
from pathlib import Path

import numpy as np

import fungiclef
from fungiclef.competition.metrics import compute_auroc
from fungiclef.decision.decision import Decision
from fungiclef.decision.functional import find_top_k
from fungiclef.evaluation.submission import read_ground_truth
from fungiclef.log import redirect_console_to_stderr
from fungiclef.provenance import require_matching_identities
from fungiclef.scores import ScoresCollection
from harness import print_header, print_row, run_fungiclef

RECIPES = ("best-cpu", "winner2025-cpu", "winner2023-cpu", "winner2022-cpu")


def time_recipe(recipe, data_directory, work_directory):
    """Run or resume the recipe, and return the minutes of its first run in `work_directory`."""
    arguments = ["run", data_directory, "--recipe", recipe, "--out", work_directory / "out"]
    result = run_fungiclef(*arguments, FUNGICLEF_CACHE=work_directory / "cache")
    minutes_path = work_directory / "minutes.json"
    if not minutes_path.exists():
        minutes_path.write_text(json.dumps(result.seconds / 60))
        (work_directory / "output.txt").write_text(result.stdout)
    return json.loads(minutes_path.read_text())


def evaluate_recipe(output_directory, solution_path):
    """Return the table cells for a finished recipe."""
    decision = Decision.load(output_directory / "submission.decision.json")
    all_scores = ScoresCollection(sorted(output_directory.glob("runs/*/test.npz")))
    member_indices = require_matching_identities(decision.models, all_scores.identities, "The scores")
    with redirect_console_to_stderr():
        decided = fungiclef.decide([all_scores.sources[index] for index in member_indices], decision=decision)
        metrics = fungiclef.evaluate(output_directory / "submission.csv", truth=solution_path)
    targets = read_ground_truth(solution_path).get_predictions(decided.result.observation_ids, solution_path)[:, 0]
    class_probabilities = decision.predict_proba(decided.scores)[:, :-1]
    top5_class_ids = decided.scores.class_ids[find_top_k(class_probabilities, 5)]
    recall_at_5 = np.mean((top5_class_ids == targets[:, None]).any(1), where=targets >= 0)
    return (
        f"{metrics['macro_f1']:.3f} ± {metrics['interval'][1] - metrics['macro_f1']:.3f}",
        f"{recall_at_5:.3f}",
        f"{compute_auroc(targets < 0, decided.result.unknown_scores):.3f}",
        f"{metrics['unknown_recall']:.2f}",
        f"{decision.local.score:.3f}" if decision.local else "",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--truth", type=Path, required=True, help="the test labels, used only for reporting")
    parser.add_argument("--work", type=Path, required=True, help="the directory for the runs; a rerun reuses them")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    args = parser.parse_args()
    print_header("recipe", "macro-F1", "recall@5", "unknown AUROC", "unknown recall", "local estimate", "minutes")
    for recipe in args.recipes:
        minutes = time_recipe(recipe, args.data, args.work / recipe)
        print_row(f"`{recipe}`", *evaluate_recipe(args.work / recipe / "out", args.truth), f"{minutes:.1f}")


if __name__ == "__main__":
    main()
