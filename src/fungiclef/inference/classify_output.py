"""Formats a `ClassificationResult` as text, as a CSV file, or as an HTML page with similar training images."""

import math
from collections.abc import Sequence
from pathlib import Path

from fungiclef.data.csv_reader import format_spreadsheet_csv
from fungiclef.data.dataset import Dataset
from fungiclef.errors import format_items
from fungiclef.inference.classify import Candidate, ClassificationResult, ObservationPrediction
from fungiclef.inference.training_images import find_training_images
from fungiclef.io import write_text, write_text_with_rotation
from fungiclef.output_paths import CLASSIFICATION_RESULT, prepare_output_path
from fungiclef.reports.html import format_count, render_template

SAFETY_WARNING = "These are predictions among the trained species. Never eat a fungus based on them."
_MAX_PAGE_OBSERVATIONS = 1000
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def write_classification(
    result: ClassificationResult, output_path: Path, dataset: Dataset | None = None, checkpoints: Sequence[Path] = ()
) -> None:
    """Write `result` to a .csv or .html file.

    Args:
        result: The predictions.
        output_path: Its suffix selects the format.
        dataset: The training data, in which the page's training images are looked up first.
        checkpoints: The run directories or checkpoint files, in which they are looked up next.
    """
    prepare_output_path(output_path, CLASSIFICATION_RESULT, dataset=dataset)
    if output_path.suffix.lower() == ".csv":
        # The user may have edited the previous table, so it is kept.
        write_text_with_rotation(output_path, format_spreadsheet_csv(result.table))
    else:
        write_text(output_path, _render_page(result, dataset, checkpoints))


def format_classification(result: ClassificationResult) -> str:
    """Return all predictions as text for a terminal."""
    lines = [line for prediction in result.predictions for line in _format_prediction(prediction)]
    return "\n".join([*lines, *result.notes, SAFETY_WARNING])


def format_summary(result: ClassificationResult, output_path: Path) -> str:
    """Return the text to print after `result` was written to `output_path`."""
    counts = _count_outcomes(result)
    observation_count = format_count(len(result.predictions), "observation")
    summary = f"Wrote {output_path}: {observation_count}, {counts['unknown']:,} unknown"
    if counts["poisonous"]:
        summary += f", {counts['poisonous']:,} with a poisonous candidate"
    if counts["unreadable"]:
        summary += f". The file lists {format_count(counts['unreadable'], 'unreadable image')}"
    return "\n".join([f"{summary}.", *result.notes, SAFETY_WARNING])


def _format_probability(probability: float) -> str:
    """Return a percentage, but never "0.0%", which would suggest certainty."""
    return "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def _format_prediction(prediction: ObservationPrediction) -> list[str]:
    extra_poisonous = [
        candidate for candidate in prediction.poisonous_candidates if candidate not in prediction.candidates
    ]
    candidates = prediction.ranking + extra_poisonous
    if not prediction.is_unknown:
        candidates.append(prediction.unknown_candidate)
    lines = [prediction.observation_id]
    for candidate in candidates:
        if not math.isnan(candidate.probability):
            suffix = " (POISONOUS)" if candidate.is_poisonous else ""
            lines.append(f"  {_format_probability(candidate.probability):>6}  {candidate.species}{suffix}")
    if taxon := prediction.fallback_taxon:
        line = f"  The species is uncertain. The {taxon.rank} is probably {taxon.name}"
        lines.append(f"{line} ({_format_probability(taxon.probability)}).")
        if taxon.poisonous_species:
            lines.append(f"  {taxon.name} includes POISONOUS species: {format_items(taxon.poisonous_species)}.")
    return lines + [f"  {note}" for note in prediction.notes]


def _count_outcomes(result: ClassificationResult) -> dict[str, int]:
    readable = [prediction for prediction in result.predictions if prediction.paths]
    return {
        "known": sum(not prediction.is_unknown for prediction in readable),
        "unknown": sum(prediction.is_unknown for prediction in readable),
        "poisonous": sum(bool(prediction.poisonous_candidates) for prediction in readable),
        "unreadable": sum(len(prediction.unreadable) for prediction in result.predictions),
    }


def _render_page(result: ClassificationResult, dataset: Dataset | None, checkpoints: Sequence[Path]) -> str:
    bank = result.bank
    bank_paths = find_training_images(bank.image_ids.tolist(), dataset, checkpoints) if bank else []
    notes = list(result.notes)
    if None in bank_paths:
        notes.append(
            f"{bank_paths.count(None):,} of the {len(bank_paths):,} training images that this page can show were not "
            "found. Pass the training data with --data."
        )
    if len(result.predictions) > _MAX_PAGE_OBSERVATIONS:
        notes.append(f"This page shows the first {_MAX_PAGE_OBSERVATIONS:,} observations. --out names.csv lists all.")

    def find_similar_images(prediction: ObservationPrediction, candidate: Candidate) -> list[str]:
        if bank is None or prediction.vectors is None or candidate.class_index is None:
            return []
        paths = [bank_paths[index] for index in bank.rank_class_images(prediction.vectors, candidate.class_index)]
        return [path for path in paths if path]

    return render_template(
        "names.html",
        _TEMPLATE_DIRECTORY,
        result=result,
        predictions=result.predictions[:_MAX_PAGE_OBSERVATIONS],
        counts=_count_outcomes(result),
        notes=notes,
        safety_warning=SAFETY_WARNING,
        find_similar_images=find_similar_images,
        format_probability=_format_probability,
        format_items=format_items,
    )
