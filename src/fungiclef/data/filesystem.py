"""Traversal of a data directory, without system files and fungiclef's outputs, and the meaning of file names."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fungiclef.data.csv_reader import normalize_header
from fungiclef.errors import UserError
from fungiclef.io import compute_content_hash, get_cache_directory
from fungiclef.output_paths import RECORD_SUFFIX, SUBMISSION_SIDECAR_SUFFIXES

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".tif", ".tiff", ".gif"),
)
STOP_WORDS = {
    *("image", "images", "img", "imgs", "photo", "photos", "pictures", "jpg", "jpeg", "jpegimages", "files"),
    *("data", "dataset", "set", "label", "labels", "metadata", "annotations", "unlabeled", "unlabelled"),
}
"""Words in a file or directory name that do not distinguish one set of images from another."""

# CVAT and Datumaro write no_label, FiftyOne _unlabeled, and Roboflow Unlabeled.
_UNLABELED_NAME = re.compile(
    r"no(label|class|annotation)s?|(un|not)(labell?ed|annotated|sorted|tagged|assigned|classified|categori[sz]ed)"
)
_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_IGNORED_PATTERNS = (
    *(".*", "~$*", "__MACOSX", "__pycache__", "@eaDir", "@__thumb", "@Recycle", "#recycle", "$RECYCLE.BIN"),
    *("System Volume Information", "lost+found", "*.lrdata", "Thumbs.db", "desktop.ini", "*:Zone.Identifier"),
    *("Folder.jpg", "AlbumArt*.jpg", "thumbs", "thumbnails"),
)
_IGNORED_NAME = re.compile("|".join(map(fnmatch.translate, _IGNORED_PATTERNS)), re.IGNORECASE)
# The files that identify a run, a recipe's output, a report or a Python environment.
_NON_DATA_MARKERS = ({"run.json"}, {"stages.json"}, {"summary.json", "index.html"}, {"pyvenv.cfg"})
_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")
_MAX_SHALLOW_DEPTH = 7
_MAX_SHALLOW_FILES = 20_000


@dataclass(frozen=True)
class DirectoryListing:
    """The sorted names of the files directly in `directory`."""

    directory: Path
    image_names: list[str]
    other_names: list[str]

    @property
    def image_paths(self) -> list[str]:
        prefix = f"{self.directory}{os.sep}"
        return [prefix + name for name in self.image_names]


def walk_directory(root: Path, shallow: bool = False) -> Iterator[DirectoryListing]:
    """Yield the listings of `root` and its subdirectories, breadth first.

    Args:
        root: The directory to traverse.
        shallow: Limit the depth and the number of files per subdirectory, and skip unreadable directories. That is
            enough to discover tables and directories, but not to list every image.
    """
    directories = [root]
    depth = 0
    while directories and not (shallow and depth > _MAX_SHALLOW_DEPTH):
        max_files = _MAX_SHALLOW_FILES if shallow and depth else None
        next_directories: list[Path] = []
        for directory in directories:
            try:
                file_names, subdirectories = _scan_directory(directory, max_files)
            except PermissionError:
                if shallow:
                    continue
                raise UserError(f"Cannot read the directory {directory}. Change its permissions, or move it.") from None
            listing = _create_listing(directory, file_names)
            if depth and _is_non_data_directory(listing):
                continue
            yield listing
            next_directories += subdirectories
        directories = sorted(next_directories)
        depth += 1


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the direct subdirectories of `directory`, without hidden and system ones."""
    return _scan_directory(directory, max_files=None)[1]


def list_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images under `directory`, at any depth."""
    return sorted(listing.directory / name for listing in walk_directory(directory) for name in listing.image_names)


def normalize_image_id(path: str) -> str:
    """Return `path` as platform-independent, valid Unicode: NFC, forward slashes, and non-UTF-8 bytes as Latin-1."""
    if not path.isascii():
        if _SURROGATE_ESCAPE.search(path):
            path = os.fsencode(path).decode("utf-8", "surrogateescape")
        path = _SURROGATE_ESCAPE.sub(lambda match: chr(ord(match[0]) - 0xDC00), path)
        path = unicodedata.normalize("NFC", path).replace("\xa0", " ")
    return path.replace("\\", "/")


def tokenize_name(name: str) -> set[str]:
    """Return the lowercase words and numbers of a file name in snake case, camel case or any other style."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}


def extract_keywords(name: str) -> set[str]:
    """Return the words of `name` other than stop words and split names: "private" for test_private_images."""
    return tokenize_name(name) - STOP_WORDS - _SPLITS_BY_WORD.keys()


def is_unlabeled_name(name: str) -> bool:
    """Return True for a directory name or a label that marks images as unlabeled, and so is not a class."""
    return bool(_UNLABELED_NAME.fullmatch(normalize_header(name)))


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as train_images or TestSet refers to, or None."""
    splits = {_SPLITS_BY_WORD[word] for word in tokenize_name(name) if word in _SPLITS_BY_WORD}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def infer_split_from_path(relative_path: Path) -> str | None:
    """Return the split of the innermost component of `relative_path` that refers to one, or None."""
    splits = map(parse_split_name, reversed(relative_path.parts))
    return next(filter(None, splits), None)


def select_unique_path(candidates: Iterable[Path], description: str, hint: str) -> Path:
    """Return the only candidate, ignoring copies and backups of it.

    Args:
        candidates: Files or directories. Must not be empty.
        description: What is being selected, for the error message, such as "the train table".
        hint: A sentence that tells the user how to resolve an ambiguity.

    Raises:
        UserError: If several different candidates remain.
    """
    paths = list(dict.fromkeys(candidates))
    originals = [path for path in paths if not any(_is_named_as_copy(path, other) for other in paths)] or paths
    content_hashes = {compute_content_hash(path) if path.is_file() else path for path in originals}
    if len(content_hashes) > 1:
        path_lines = "".join(f"\n  {path}" for path in originals)
        raise UserError(f"Found several candidates for {description}. {hint}{path_lines}")
    return originals[0]


def _is_named_as_copy(path: Path, original: Path) -> bool:
    """Return True for "train - Copy.csv" or backup/train.csv if `original` is train.csv."""
    prefix, original_stem, suffix = path.stem.lower().partition(original.stem.lower() or "/")
    if not original_stem:
        return False
    if path.parent == original.parent:
        return bool(extract_keywords(prefix + suffix))
    return original.parent in path.parents


def _scan_directory(directory: Path, max_files: int | None) -> tuple[list[str], list[Path]]:
    """Return the sorted file names and the subdirectories of `directory`."""
    file_names = []
    subdirectories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if _IGNORED_NAME.match(entry.name):
                continue
            if not entry.is_dir():
                file_names.append(entry.name)
            elif not (entry.is_symlink() and _is_symlink_cycle(Path(entry.path))):
                subdirectories.append(Path(entry.path))
            if len(file_names) == max_files:
                break
    return sorted(file_names), subdirectories


def _is_symlink_cycle(symlink: Path) -> bool:
    return symlink.resolve() in (parent.resolve() for parent in symlink.parents)


def _create_listing(directory: Path, file_names: list[str]) -> DirectoryListing:
    """Separate images from other files, and omit submissions and their sidecar files."""
    submission_stems = [name.removesuffix(RECORD_SUFFIX) for name in file_names if name.endswith(RECORD_SUFFIX)]
    output_suffixes = (".csv", ".npz", *SUBMISSION_SIDECAR_SUFFIXES)
    output_names = {(stem + suffix).lower() for stem in submission_stems for suffix in output_suffixes}
    image_names = []
    other_names = []
    for name in file_names:
        lowercase_name = name.lower()
        if lowercase_name in output_names:
            continue
        if lowercase_name.endswith(IMAGE_SUFFIXES):
            image_names.append(name)
        else:
            other_names.append(name)
    return DirectoryListing(directory, image_names, other_names)


def _is_non_data_directory(listing: DirectoryListing) -> bool:
    file_names = set(listing.other_names)
    has_marker = any(markers <= file_names for markers in _NON_DATA_MARKERS)
    return has_marker or listing.directory == get_cache_directory().absolute()
