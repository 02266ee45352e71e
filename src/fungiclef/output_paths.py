"""The policy for output paths. Every command and API call validates its outputs here before it does any work.

An output may take the path of a previous output of the same kind, and of no other file. The writer decides whether
that previous output is renamed or replaced (docs/evaluation.md).
"""

import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from fungiclef.errors import UserError
from fungiclef.scores import TEST_SCORES_FILE, VALIDATION_SCORES_FILE, Scores

type OutputPredicate = Callable[[Path], bool]

# The files that are written beside a submission, NAME.csv.
RECORD_SUFFIX = ".record.json"
DECISION_SUFFIX = ".decision.json"
HISTOGRAM_SUFFIX = ".png"
SUBMISSION_SIDECAR_SUFFIXES = (RECORD_SUFFIX, DECISION_SUFFIX, HISTOGRAM_SUFFIX)

DEMO_MARKER = ".synthetic"
SPLIT_COLUMNS = ("image_id", "file", "observation_id", "class_id", "species", "split", "fold", "held_out")
_CHECKPOINT_FILE = "model.safetensors"
_RUN_RECORD = "run.json"
_TRAINER_FILES = (_CHECKPOINT_FILE, "resume.safetensors", "config.yaml", "metrics.csv")
_FILE_SUFFIXES = {".csv", ".html", ".json", ".npz", ".zip", ".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".onnx"}
_HEADER_BYTES = 4096


class DatasetLayout(Protocol):
    """The members of `data.dataset.Dataset` that locate its files. It is in a higher layer than this module."""

    @property
    def location(self) -> Path: ...

    @property
    def root(self) -> Path: ...

    @property
    def is_dataframe(self) -> bool: ...

    @property
    def splits(self) -> Iterable[str]: ...

    @property
    def table_paths(self) -> Mapping[str, Path]: ...

    def get_table(self, split: str) -> Any: ...


@dataclass(frozen=True)
class FileKind:
    """A kind of output file.

    Attributes:
        description: The noun that error messages use.
        suffixes: The valid suffixes, in lower case.
        is_previous_output: Whether an existing file is an output of this kind.
        sidecars: The same predicate for each file that is written beside the output, by suffix.
        is_annotation_table: Whether data discovery would read the file as a table of the data set.
    """

    description: str
    suffixes: tuple[str, ...]
    is_previous_output: OutputPredicate
    sidecars: Mapping[str, OutputPredicate] = field(default_factory=dict)
    is_annotation_table: bool = False


@dataclass(frozen=True)
class DirectoryKind:
    """A kind of output directory.

    Attributes:
        description: The noun that error messages use.
        is_previous_output: Whether an existing directory is an output of this kind.
        entry_patterns: Glob patterns of the entries that the command writes.
    """

    description: str
    is_previous_output: OutputPredicate
    entry_patterns: tuple[str, ...] = ()


def prepare_output_path(
    output: str | os.PathLike[str],
    kind: FileKind | DirectoryKind,
    *,
    inputs: Iterable[object] = (),
    dataset: DatasetLayout | None = None,
    parameter: str = "--out",
) -> Path:
    """Validate an output path and create its directory. No existing file is changed.

    Args:
        output: The path that the user gave.
        kind: What will be written there.
        inputs: The command's input files and other outputs. Values that are not paths are ignored.
        dataset: The data set that the command reads, if any.
        parameter: The option that error messages name.

    Raises:
        UserError: If writing would overwrite or rename an input or a file of another kind, would change how `dataset`
            is read, or would fail because of the path's suffix, type or permissions.
    """
    path = Path(output)
    input_paths = [Path(source) for source in inputs if isinstance(source, str | os.PathLike)]
    try:
        if isinstance(kind, FileKind):
            conflict = next(_find_file_conflicts(path, kind, input_paths, dataset), None)
        else:
            conflict = next(_find_directory_conflicts(path, kind, dataset), None)
        if conflict:
            raise UserError(f"Cannot write the {kind.description} to {parameter} {path}: {conflict}.")
        _check_writable(path if isinstance(kind, FileKind) else path / "output")
    except OSError as error:
        raise UserError(f"{parameter} {path} is not writable: {error.strerror} ({error.filename}).") from None
    return path


def prepare_checkpoint_path(output: str | os.PathLike[str], kind: FileKind, inputs: Iterable[object] = ()) -> Path:
    """Call `prepare_output_path` for an `output` that is either a .safetensors file or a directory for one."""
    path = Path(output)
    is_file_path = _has_file_suffix(path) or os.path.isfile(path)  # noqa: PTH113 - Path.is_file can raise in 3.12
    return prepare_output_path(path if is_file_path else path / _CHECKPOINT_FILE, kind, inputs=inputs)


def _find_file_conflicts(
    path: Path, kind: FileKind, inputs: list[Path], dataset: DatasetLayout | None
) -> Iterator[str]:
    """Yield the reasons why `path` and its sidecar files must not be written."""
    if path.suffix.lower() not in kind.suffixes:
        yield f"expected the suffix {' or '.join(kind.suffixes)}"
    predicates = {path: kind.is_previous_output}
    predicates |= {path.with_suffix(suffix): predicate for suffix, predicate in kind.sidecars.items()}
    for target, is_previous_output in predicates.items():
        if target.is_dir():
            yield f"{target} is a directory"
        if any(_is_same_file(target, source) for source in inputs):
            yield f"{target} is also an input or another output of this command"
        if dataset and any(_is_same_file(target, table) for table in dataset.table_paths.values()):
            yield f"{target} is a table of the data set"
        if target.name in _TRAINER_FILES and target.with_name(_RUN_RECORD).exists():
            yield f"{target} belongs to the run in {target.parent}"
        if os.path.lexists(target) and not _evaluate_predicate(is_previous_output, target):
            yield f"{target} exists and is not a previous output of this kind. Use another path, or delete the file"
    if kind.is_annotation_table and dataset and _is_data_directory(dataset) and _is_inside(path, dataset.root):
        yield f"later commands would read it as a table of the data set. Use a path outside {dataset.root}"


def _find_directory_conflicts(path: Path, kind: DirectoryKind, dataset: DatasetLayout | None) -> Iterator[str]:
    """Yield the reasons why the command must not write into the directory `path`."""
    if not path.is_dir():
        if os.path.lexists(path) or _has_file_suffix(path):
            yield "expected a directory, not a file"
        return
    # Listed before the predicate is evaluated: under torchrun, rank 0 writes the run record and then these entries.
    entries = [entry for pattern in kind.entry_patterns for entry in path.glob(pattern)]
    if _evaluate_predicate(kind.is_previous_output, path):
        return
    for entry in entries:
        yield f"{entry} exists and is not part of a previous output of this kind. Use another directory"
    if dataset and _contains_data(path, dataset):
        yield f"it contains files of the data set {dataset}, and output directories are not read as data"


def _contains_data(directory: Path, dataset: DatasetLayout) -> bool:
    """Return True if an output in `directory` would be mixed with the data, or hide part of it from discovery."""
    if _is_same_file(directory, dataset.root):
        return _is_data_directory(dataset)
    if dataset.is_dataframe or _is_inside(dataset.root, directory) or not any(directory.iterdir()):
        return False
    data_directories = {str(table.parent) for table in dataset.table_paths.values()}
    for split in dataset.splits:
        with suppress(UserError):  # a split that the command does not use may be incomplete
            data_directories.update(map(os.path.dirname, dataset.get_table(split)["path"].tolist()))
    return any(_is_inside(Path(data_directory), directory) for data_directory in data_directories)


def _check_writable(path: Path) -> None:
    """Create a file with a name as long as that of the temporary file for `path`. os.access misses some failures."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", suffix=".check").close()


def _is_data_directory(dataset: DatasetLayout) -> bool:
    return not dataset.is_dataframe and dataset.location.is_dir()


def _has_file_suffix(path: Path) -> bool:
    # A sweep names its run directories KEY=VALUE, and the value may be a file name.
    return path.suffix.lower() in _FILE_SUFFIXES and "=" not in path.name and not os.path.isdir(path)  # noqa: PTH112


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)  # also covers hard links and case-insensitive file systems
    return os.path.realpath(first) == os.path.realpath(second)


def _is_inside(path: Path, directory: Path) -> bool:
    """Check the path both as written and resolved, because data discovery follows symbolic links."""
    variants = [Path(normalize(path)) for normalize in (os.path.abspath, os.path.realpath)]
    return any(_is_same_file(parent, directory) for variant in variants for parent in (variant, *variant.parents))


def _evaluate_predicate(is_previous_output: OutputPredicate, path: Path) -> bool:
    """Return `is_previous_output(path)`, or False if the file cannot be parsed."""
    try:
        return is_previous_output(path)
    except (UserError, OSError, ValueError, zipfile.BadZipFile):
        return False


def _read_header(path: Path) -> str:
    if not path.is_file():  # opening a named pipe would block
        return ""
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES).decode("utf-8-sig", errors="replace")


def _read_columns(path: Path) -> list[str]:
    return _read_header(path).partition("\n")[0].strip().split(",")


def _read_json_object(path: Path) -> dict[str, Any]:
    value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise UserError(f"{path} is not a JSON object.")
    return value


def _has_page_title(path: Path, title_prefix: str) -> bool:
    header = _read_header(path)
    return '<meta name="generator" content="fungiclef">' in header and f"<title>{title_prefix}" in header


def _is_submission_record(path: Path) -> bool:
    """Return False for a record with only a leaderboard score, which describes a file that the user made."""
    return "command" in _read_json_object(path)


def _has_submission_record(path: Path) -> bool:
    suffix = next((suffix for suffix in SUBMISSION_SIDECAR_SUFFIXES if path.name.endswith(suffix)), path.suffix)
    return _is_submission_record(path.with_name(path.name.removesuffix(suffix) + RECORD_SUFFIX))


def _is_inference_scores(path: Path) -> bool:
    return "checkpoints" in Scores.load(path, logits=False).origin


def _is_ensemble_scores(path: Path) -> bool:
    # Inference with several models records an ensemble method too, and so may the val.npz of a run.
    origin = Scores.load(path, logits=False).origin
    is_run_file = path.name == VALIDATION_SCORES_FILE and path.with_name(_RUN_RECORD).exists()
    return "ensemble" in origin and "checkpoints" not in origin and not is_run_file


def _is_classification_result(path: Path) -> bool:
    if path.suffix.lower() == ".html":
        return _has_page_title(path, "Names for ")
    return {"observation_id", "probability", "unknown_probability"} <= set(_read_columns(path))


def _is_pseudo_label_table(path: Path) -> bool:
    return {"class_id", "confidence", "observation_id", "image_path"} <= set(_read_columns(path))


def _is_2024_submission(directory: Path) -> bool:
    with zipfile.ZipFile(directory / "packages.zip") as archive:
        return "fungiclef/__init__.py" in archive.namelist()


def _is_training_run(directory: Path) -> bool:
    record = _read_json_object(directory / _RUN_RECORD)
    return "finished" in record and bool(record.get("settings"))


def _is_imported_run(directory: Path) -> bool:
    record = _read_json_object(directory / _RUN_RECORD)
    return "finished" in record and record.get("settings") == {}


def _is_recipe_output(directory: Path) -> bool:
    # Each key of stages.json is the path of a stage's first output.
    return all(Path(name).suffix in _FILE_SUFFIXES for name in _read_json_object(directory / "stages.json"))


SUBMISSION = FileKind(
    "submission",
    (".csv",),
    _has_submission_record,
    dict.fromkeys(SUBMISSION_SIDECAR_SUFFIXES, _has_submission_record),
)
SUBMISSION_WITH_SCORES = replace(SUBMISSION, sidecars={**SUBMISSION.sidecars, ".npz": _is_inference_scores})
CLASSIFICATION_RESULT = FileKind("classification result", (".csv", ".html"), _is_classification_result)
PSEUDO_LABELS = FileKind("pseudo-labels", (".csv",), _is_pseudo_label_table)
SPLIT_TABLE = FileKind(
    "split table",
    (".csv",),
    lambda path: tuple(_read_columns(path)) == SPLIT_COLUMNS,
    is_annotation_table=True,
)
ENSEMBLE_SCORES = FileKind("ensemble scores", (".npz",), _is_ensemble_scores)
DATA_PAGE = FileKind("data page", (".html", ".htm"), lambda path: _has_page_title(path, "The data in "))
CONVERTED_CHECKPOINT = FileKind("converted checkpoint", (".safetensors",), lambda _: False)

_RUN_ENTRIES = (_RUN_RECORD, *_TRAINER_FILES, VALIDATION_SCORES_FILE, TEST_SCORES_FILE)
TRAINING_RUN = DirectoryKind("training run", _is_training_run, _RUN_ENTRIES)
IMPORTED_RUN = DirectoryKind("imported run", _is_imported_run, _RUN_ENTRIES)
RECIPE_OUTPUT = DirectoryKind(
    "recipe output",
    _is_recipe_output,
    (
        "stages.json",
        _RUN_RECORD,
        _CHECKPOINT_FILE,
        "ensemble.npz",
        "ensemble-val.npz",
        "round1",
        *(f"submission{suffix}" for suffix in (".csv", *SUBMISSION_SIDECAR_SUFFIXES)),
    ),
)
DEMO_DATA = DirectoryKind(
    "demo data",
    lambda directory: (directory / DEMO_MARKER).exists() or (directory / "solution.csv").exists(),
    ("*",),
)
# The report writes NAME.new.csv beside a NAME.csv of the user's, so none of its entries can conflict.
OVERLAP_REPORT = DirectoryKind("overlap report", lambda path: _has_page_title(path / "index.html", "Overlap of "))
SUBMISSION_2024 = DirectoryKind("2024 submission", _is_2024_submission, ("script.py", "packages.zip"))
