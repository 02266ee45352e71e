"""The report of analyze_overlap.py: index.html, its tables as CSV files, and summary.json."""

import hashlib
import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import IO, Any

import numpy as np
import pandas as pd

from fungiclef.data.csv_reader import format_spreadsheet_csv
from fungiclef.errors import UserError
from fungiclef.io import write_text
from fungiclef.output_paths import OVERLAP_REPORT, prepare_output_path
from fungiclef.provenance import require_matching_identities
from fungiclef.reports import class_analysis, overlap, review
from fungiclef.reports.class_analysis import ClassInfo
from fungiclef.reports.ensemble_selection import EnsembleSearch
from fungiclef.reports.gallery import Gallery
from fungiclef.reports.html import render_template
from fungiclef.reports.model_comparison import ModelComparison
from fungiclef.reports.overlap import ModelSubset, OverlapAnalysis
from fungiclef.reports.recommendation import (
    Recommendation,
    build_submission_commands,
    describe_missing_data,
    recommend_submission,
)
from fungiclef.scores import resolve_test_scores_path, resolve_validation_scores_path

_MAX_LISTED_SUBSETS = 8
_TABLES_IN_SUMMARY = ("models", "methods", "best_ensembles", "error_classes")


def write_overlap_report(
    scores: Sequence[Path],
    out: Path,
    *,
    per: str = "photo",
    truth: Path | None = None,
    methods: Sequence[str] | None = None,
    corrected: Path | None = None,
    second: Sequence[Path] | None = None,
    second_truth: Path | None = None,
    tags: Path | None = None,
    gallery: int = 100,
    data: Path | None = None,
    overrides: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Compare several models and write the report. The parameters are named after analyze_overlap.py's options.

    Args:
        scores: Scores files, or run directories, whose val.npz is used.
        out: The output directory.
        per: "photo" evaluates each image, and "observation" the mean logits of each observation.
        truth: Labels by image or by observation, which replace those in `scores`.
        methods: A method name for each of `scores`. None derives the names from the configs.
        corrected: Label corrections, for the `corrected_accuracy` column.
        second: The same models' scores on a second set, in any order. For a run directory, its test.npz is used.
        second_truth: The labels of `second`.
        tags: The error-class tags that an earlier report exported.
        gallery: The maximum number of hard items, and of likely label errors, that the page shows with images.
        data: The dataset, for images and metadata priors. None uses the location that `scores` record.
        overrides: The dataset's `--set` overrides.

    Returns:
        The content of summary.json.

    Raises:
        UserError: If an argument is invalid, or the files have no labeled image in common.
    """
    if per not in ("photo", "observation"):
        raise UserError(f"--per must be 'photo' or 'observation', got {per!r}.")
    for option, values in {"--methods": methods, "--second": second}.items():
        if values and len(values) != len(scores):
            raise UserError(f"{option} needs one value for each of the {len(scores)} scores files, got {len(values)}.")

    paths = [resolve_validation_scores_path(location) for location in scores]
    comparison = ModelComparison(paths, truth, corrected, data, overrides)
    prepare_output_path(out, OVERLAP_REPORT, dataset=comparison.dataset)
    second_comparison = _load_second_comparison(comparison, second, second_truth) if second else None

    with _open_scratch_file(out) as scratch_file:
        analysis = OverlapAnalysis(comparison, per, scratch_file, methods)
        tags_by_item = review.read_tags(tags, analysis) if tags else {}
        search = EnsembleSearch(analysis)

    model_table = overlap.build_model_table(analysis)
    notes = list(comparison.notes)
    if corrected:
        model_table["corrected_accuracy"], note = _evaluate_corrected_labels(analysis, corrected)
        notes.append(note)
    if second_comparison:
        with _open_scratch_file(out) as scratch_file:
            second_table = overlap.build_model_table(OverlapAnalysis(second_comparison, per, scratch_file))
        model_table[["second_accuracy", "second_macro_f1"]] = second_table[["accuracy", "macro_f1"]]
        notes += [f"In the second set: {note}" for note in second_comparison.notes]

    class_info = ClassInfo.from_analysis(analysis)
    distributions = overlap.compute_overlap_distributions(analysis, class_info.get_tier_masks(analysis.targets))
    tables = {
        "models": model_table,
        "methods": overlap.build_method_table(model_table),
        "overlap": overlap.build_overlap_table(distributions),
        "pairs": overlap.build_pair_table(analysis, search.compute_accuracies("probabilities")),
        "ensembles": search.build_subset_table(),
        "ensemble_by_overlap": search.build_overlap_accuracy_table(),
        "best_ensembles": search.build_best_subset_table(),
        "classes": class_analysis.build_class_table(analysis, class_info),
        "confusions": class_analysis.build_confusion_table(analysis, class_info),
        "label_errors": class_analysis.build_label_error_table(analysis, class_info),
        "answers": overlap.build_prediction_table(analysis, class_info.names),
    }
    if tags_by_item:
        tables["error_classes"] = review.build_error_class_table(tags_by_item, analysis)
    recommendation = recommend_submission(comparison, analysis.model_ranking)

    writer = _ReportWriter(out, input_paths=[path for path in (truth, corrected, second_truth, tags) if path])
    file_names = {
        name: writer.write_file(f"{name}.csv", format_spreadsheet_csv(table)) for name, table in tables.items()
    }
    summary = _build_summary(analysis, search, recommendation, tables)
    summary["notes"] = notes + writer.notes

    page = render_template(
        "overlap/index.html",
        analysis=analysis,
        recommendation=recommendation,
        summary=summary,
        file_names=file_names,
        class_names=class_info.names,
        overlap_distributions=distributions,
        review_data=review.build_review_data(
            analysis, class_info, tables["label_errors"], tags_by_item, tags, corrected
        ),
        gallery=Gallery(analysis, class_info, tables, max_items=gallery),
        build_commands=partial(build_submission_commands, comparison, recommendation),
        **_build_table_context(analysis, search, tables),
    )
    summary["page"] = str(out / writer.write_file("index.html", page))
    writer.write_file("summary.json", json.dumps(summary, indent=1))
    return summary


def _open_scratch_file(output_directory: Path) -> IO[bytes]:
    """Open a temporary file in `output_directory`, since the system's temporary directory is often backed by RAM."""
    return tempfile.TemporaryFile(dir=output_directory)


def _load_second_comparison(
    comparison: ModelComparison, locations: Sequence[Path], ground_truth_path: Path | None
) -> ModelComparison:
    """Load the same models' scores on a second set, in the model order of `comparison`."""
    paths = [resolve_test_scores_path(location) for location in locations]
    second_comparison = ModelComparison(paths, ground_truth_path)
    order = require_matching_identities(comparison.identities, second_comparison.identities, "The --second files")
    if order == sorted(order):
        return second_comparison
    return ModelComparison([paths[index] for index in order], ground_truth_path)


def _evaluate_corrected_labels(analysis: OverlapAnalysis, corrections_path: Path) -> tuple[np.ndarray, str]:
    """Return each model's accuracy on the corrected labels, and a note. Items corrected to unknown are excluded."""
    original_labels = analysis.class_ids[analysis.targets]
    corrections = analysis.comparison.corrections.reindex(analysis.image_ids)
    corrected_labels = np.where(corrections.isna(), original_labels, corrections)
    correct_counts = (analysis.class_ids[analysis.predictions] == corrected_labels).sum(1)
    known_count = np.isin(corrected_labels, analysis.class_ids).sum()
    changed_count = (corrected_labels != original_labels).sum()
    note = (
        f"Rows applied from {corrections_path}: {analysis.comparison.correction_row_count:,}. "
        f"They change the labels of {changed_count:,} of the {analysis.item_count:,} compared {analysis.unit}s."
    )
    return correct_counts / max(known_count, 1), note


def _build_summary(
    analysis: OverlapAnalysis, search: EnsembleSearch, recommendation: Recommendation, tables: dict[str, pd.DataFrame]
) -> dict[str, Any]:
    """Return the content of summary.json, without "notes" and "page"."""
    names = analysis.model_names
    best_candidate = recommendation.best_candidate
    best_single = recommendation.single_models[0]
    ensemble = recommendation.ensemble
    commands = build_submission_commands(analysis.comparison, recommendation, best_candidate)
    summary = {
        "advice": {
            "verdict": recommendation.format_summary([name.title for name in names]),
            "models": [names[model_index].file_name for model_index in best_candidate.model_indices],
            "metric": recommendation.edition.metric,
            "protocol": recommendation.protocol,
            "score": best_candidate.score,
            "best_single_model": names[best_single.model_indices[0]].file_name,
            "best_single_score": best_single.score,
            "ensemble_score": ensemble.score if ensemble else None,
            "difference_interval": recommendation.confidence_interval if ensemble else None,
            "commands": commands.lines,
            "caveat": commands.caveat,
            "data_warning": describe_missing_data(analysis.comparison, recommendation),
        },
        "per": analysis.per,
        "items": analysis.item_count,
        "unknown_set_aside": analysis.unknown_item_count,
        "overlap_counts": tables["ensemble_by_overlap"]["items"].tolist(),
        "mean_probability_accuracy": search.compute_accuracies("probabilities")[search.all_models],
        "vote_accuracy": search.compute_accuracies("vote")[search.all_models],
        "oracle_accuracy": (~analysis.is_hard).mean(),
        "pairs": overlap.summarize_pairs(tables["pairs"]),
        "likely_label_errors": len(tables["label_errors"]),
    }
    for name in _TABLES_IN_SUMMARY:
        if name in tables:
            summary[name] = json.loads(tables[name].to_json(orient="records"))  # converts NaN to null
    return summary


def _build_table_context(
    analysis: OverlapAnalysis, search: EnsembleSearch, tables: dict[str, pd.DataFrame]
) -> dict[str, Any]:
    """Return the template variables of the page's tables and legends."""
    return {
        "model_letters": {model_index: _format_rank(rank) for rank, model_index in enumerate(analysis.model_ranking)},
        "model_rows": tables["models"].to_dict("records"),
        "method_rows": tables["methods"].to_dict("records"),
        "class_rows": tables["classes"].to_dict("index"),
        "confusion_rows": tables["confusions"].to_dict("index"),
        "overlap_group_rows": tables["ensemble_by_overlap"].to_dict("records"),
        "top_k_rows": search.build_top_k_table().to_dict("records"),
        "correct_subsets": _list_top_correct_subsets(analysis),
        "complementarity": overlap.compute_complementarity(analysis),
        "frequency_tiers": class_analysis.FREQUENCY_TIERS,
        "error_classes": review.ERROR_CLASSES,
    }


def _format_rank(rank: int) -> str:
    """Return the letter that abbreviates a model's name: A to Z, then A1, B1 and so on."""
    cycle, letter_index = divmod(rank, len(ascii_uppercase))
    return ascii_uppercase[letter_index] + str(cycle or "")


def _list_top_correct_subsets(analysis: OverlapAnalysis) -> list[tuple[ModelSubset, int]]:
    """Return the item counts of the empty subset (the hard items) and then of the most frequent other subsets."""
    counts = overlap.count_correct_subsets(analysis)
    non_empty_subsets = [(subset, count) for subset, count in counts.most_common() if subset]
    return [((), counts[()]), *non_empty_subsets[:_MAX_LISTED_SUBSETS]]


class _ReportWriter:
    """Writes a report's files, but never overwrites a file that the user created, edited or passed as an input.

    The manifest `.written` lists the SHA-256 of every file that a report has written to the directory.
    """

    def __init__(self, output_directory: Path, input_paths: Collection[Path]) -> None:
        self.notes: list[str] = []
        self._output_directory = output_directory
        self._input_paths = [path.resolve() for path in input_paths]
        self._manifest_path = output_directory / ".written"
        self._written_hashes = set(self._manifest_path.read_text().split()) if self._manifest_path.exists() else set()

    def write_file(self, file_name: str, text: str) -> str:
        """Write `text`, and return the file name that was used: NAME.new.csv if NAME.csv belongs to the user."""
        self._written_hashes.add(hashlib.sha256(text.encode()).hexdigest())
        write_text(self._manifest_path, "\n".join(sorted(self._written_hashes)))
        path = self._output_directory / file_name
        while self._is_protected(path):
            path = path.with_suffix(f".new{path.suffix}")
        write_text(path, text)
        if path.name != file_name:
            self.notes.append(f"Kept your {file_name} unchanged, and wrote the report's version as {path.name}.")
        return path.name

    def _is_protected(self, path: Path) -> bool:
        if not path.is_file():
            return path.exists(follow_symlinks=False)  # a directory or a dangling symlink
        if path.resolve() in self._input_paths:
            return True
        return hashlib.sha256(path.read_bytes()).hexdigest() not in self._written_hashes
