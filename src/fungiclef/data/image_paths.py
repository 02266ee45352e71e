"""Resolution of the image paths in a table to files on disk.

A listed path may be a bare file name, lack its suffix, differ in case, or come from another machine.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from fungiclef.data.filesystem import IMAGE_SUFFIXES, extract_keywords, infer_split_from_path, normalize_image_id
from fungiclef.errors import UserError
from fungiclef.io import compute_content_hash

type _ResolvedPaths = dict[int, str]
"""The path of each image that was found, by row index."""

# With at most this fraction of the images missing, the directory is taken as correct and the search stops.
_MAX_MISSING_FRACTION = 0.05
_MAX_COMPARED_IMAGES = 10
_MAX_LISTED_DIRECTORIES = 10


@dataclass(frozen=True)
class SearchPath:
    """The directories that may contain a table's images. File names such as 0.jpg recur, so the order matters."""

    preferred: Sequence[Path] = ()
    """The directories that the edition or the user specifies, in order of precedence."""
    matching: Sequence[Path] = ()
    """The directories that are named after the table or its split, and their subdirectories."""
    bases: Sequence[Path] = ()
    """The directories that the listed paths may be relative to."""
    fallbacks: Sequence[Sequence[Path]] = ()
    """Groups of directories, in order of precedence, to search if `preferred` and `matching` contain no image."""


def build_search_path(
    table_path: Path, split: str | None, root: Path, directories: Sequence[Path], preferred: Sequence[Path]
) -> SearchPath:
    """Rank the `directories` under `root` by how likely they are to contain the images of a table."""
    directory_splits = {directory: infer_split_from_path(directory.relative_to(root)) for directory in directories}
    table_keywords = extract_keywords(table_path.stem)

    def score_directory(directory: Path) -> int:
        """For private.csv, private/ scores higher than test/. The directory of another split scores 0."""
        if split and directory_splits[directory] not in (split, None):
            return 0
        has_common_keyword = bool(table_keywords & extract_keywords(str(directory.relative_to(root))))
        has_same_split = bool(split and directory_splits[directory] == split)
        return 2 * has_common_keyword + has_same_split

    scores = {directory: score_directory(directory) for directory in directories}
    best_score = max(scores.values(), default=0)
    matching = [directory for directory in directories if best_score and scores[directory] == best_score]

    # A val table is often split off the training table, while its images stay in the training directory.
    split_groups = [(split,), (None,), ("train",), ("val", "test")] if split else [(None, "train", "val", "test")]
    fallbacks = [[path for path in directories if directory_splits[path] in group] for group in split_groups]
    bases = list(dict.fromkeys([table_path.parent, root]))
    return SearchPath(preferred, matching, bases, fallbacks)


def resolve_image_paths(listed_paths: Sequence[str], search_path: SearchPath, override_key: str) -> list[str]:
    """Return the file of each listed path. A missing image gets the path at which it was expected.

    Args:
        listed_paths: The paths as the table lists them.
        search_path: Where to search.
        override_key: The `--set` key that selects a directory, for the error message.

    Raises:
        UserError: If several directories contain different images under the listed names.
    """
    resolver = _PathResolver(listed_paths, override_key)
    primary_bases = [*search_path.preferred, *(search_path.bases if resolver.has_directories else [])]
    resolved = resolver.resolve(primary_bases, [search_path.matching])
    if not resolved:
        resolved = resolver.resolve(search_path.bases, search_path.fallbacks)
    if len(resolved) == len(listed_paths):
        return [resolved[row] for row in range(len(listed_paths))]

    expected_directory = [*primary_bases, *search_path.matching, *search_path.bases][0]
    if resolved and not resolver.has_directories:
        expected_directory = Path(next(iter(resolved.values()))).parent
    return [
        resolved.get(row) or os.path.join(expected_directory, image_id)  # noqa: PTH118
        for row, image_id in enumerate(resolver.image_ids)
    ]


class _DirectoryIndex:
    """The entries of a directory, by exact name and by lowercase stem."""

    def __init__(self, path: Path) -> None:
        self._prefix = os.path.join(os.path.normpath(path), "")  # noqa: PTH118 - 400,000 Paths are slow to create
        try:
            self._entries = {normalize_image_id(name): name for name in os.listdir(path)}  # noqa: PTH208
        except OSError:
            self._entries = {}

    @cached_property
    def entries_by_stem(self) -> dict[str, str]:
        names = sorted(self._entries, reverse=True)  # a.jpg takes precedence over a.png
        return {_get_stem(name): self._entries[name] for name in names}

    def find_path(self, name: str) -> str | None:
        entry = self._entries.get(name) or self.entries_by_stem.get(_get_stem(name))
        return self._prefix + entry if entry else None


class _PathResolver:
    def __init__(self, listed_paths: Sequence[str], override_key: str) -> None:
        self.image_ids = list(map(normalize_image_id, listed_paths))
        self._listed_paths = listed_paths
        self._override_key = override_key
        self._index_directory = cache(_DirectoryIndex)
        # For each listed parent directory, with its trailing slash: the file name of each row.
        self._files_by_parent: dict[str, dict[int, str]] = defaultdict(dict)
        for row, image_id in enumerate(self.image_ids):
            parent, slash, file_name = image_id.rpartition("/")
            self._files_by_parent[parent + slash][row] = file_name
        self.has_directories = any(self._files_by_parent)

    def resolve(self, bases: Iterable[Path], directory_groups: Iterable[Sequence[Path]]) -> _ResolvedPaths:
        """Join the paths to each of `bases`, then search each of `directory_groups`, and keep the largest result."""
        best: _ResolvedPaths = {}
        for base in bases:
            best = max(best, self._resolve_relative_to(base), key=len)
            if len(best) == len(self.image_ids):
                break
        for directories in directory_groups:
            if directories and not self._is_complete(best):
                best = max(best, self._search_directories(directories), key=len)
        return self._drop_inexact_duplicates(best)

    def _is_complete(self, resolved: _ResolvedPaths) -> bool:
        return len(resolved) >= (1 - _MAX_MISSING_FRACTION) * len(self.image_ids)

    def _resolve_relative_to(self, base: Path) -> _ResolvedPaths:
        resolved = {}
        for parent, file_names in self._files_by_parent.items():
            index = self._index_directory(self._resolve_directory_case(base / parent))
            for row, file_name in file_names.items():
                if path := index.find_path(file_name):
                    resolved[row] = path
                elif "\\" in self._listed_paths[row]:  # the backslash may belong to the file name
                    literal_path = base / self._listed_paths[row]
                    if os.path.isfile(literal_path):  # noqa: PTH113 - Path.is_file raises for a long name
                        resolved[row] = str(literal_path)
        return resolved

    def _resolve_directory_case(self, directory: Path) -> Path:
        """Return `directory` with the case and the Unicode form that its components have on disk."""
        if os.path.isdir(directory) or directory == directory.parent:  # noqa: PTH112 - as above
            return directory
        parent = self._resolve_directory_case(directory.parent)
        return Path(self._index_directory(parent).find_path(directory.name) or parent / directory.name)

    def _search_directories(self, directories: Sequence[Path]) -> _ResolvedPaths:
        """Match ever shorter suffixes of the listed paths, which may come from another machine."""
        resolved: _ResolvedPaths = {}
        max_depth = max(parent.count("/") for parent in self._files_by_parent)
        for depth in range(max_depth, -1, -1):
            unresolved_parents = [
                parent for parent, file_names in self._files_by_parent.items() if resolved.keys().isdisjoint(file_names)
            ]
            resolved |= self._merge_matches(self._match_suffixes(directories, unresolved_parents, depth))
            if self._is_complete(resolved):
                break
        return resolved

    def _match_suffixes(
        self, directories: Sequence[Path], parents: list[str], depth: int
    ) -> dict[Path, _ResolvedPaths]:
        """Return, for each base directory, the rows whose last `depth` directories and file name exist under it."""
        suffixes = {parent: _get_path_suffix(parent, depth) for parent in self._files_by_parent}
        occurrences = Counter(
            (suffixes[parent], file_name)
            for parent, file_names in self._files_by_parent.items()
            for file_name in file_names.values()
        )
        # Path suffix -> file stem -> (row, file name).
        queries: dict[str, dict[str, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
        for parent in parents:
            suffix = suffixes[parent]
            for row, file_name in self._files_by_parent[parent].items():
                if occurrences[suffix, file_name] == 1:  # cat/0.jpg and dog/0.jpg are ambiguous at depth 0
                    queries[suffix][_get_stem(file_name)].append((row, file_name))

        matches: dict[Path, _ResolvedPaths] = defaultdict(dict)
        for directory in directories:
            rows_by_stem = queries.get(_get_path_suffix(f"{normalize_image_id(str(directory))}/", depth))
            if not rows_by_stem:
                continue
            index = self._index_directory(directory)
            base = [directory, *directory.parents][min(depth, len(directory.parents))]
            for stem in index.entries_by_stem.keys() & rows_by_stem.keys():
                matches[base].update((row, index.find_path(file_name) or "") for row, file_name in rows_by_stem[stem])
        return matches

    def _merge_matches(self, matches: dict[Path, _ResolvedPaths]) -> _ResolvedPaths:
        """Take the base with the largest match, then those with disjoint matches, such as the shards of a download."""
        if not matches:
            return {}
        ranked_bases = sorted(matches, key=lambda base: len(matches[base]), reverse=True)
        largest = matches[ranked_bases[0]]
        overlapping = {
            base: matches[base] for base in ranked_bases if len(largest.keys() & matches[base]) > len(largest) / 2
        }
        resolved = dict(self._break_tie(overlapping))
        if not self._is_complete(resolved):
            for base in ranked_bases:
                if resolved.keys().isdisjoint(matches[base]):
                    resolved |= matches[base]
        return resolved

    def _break_tie(self, matches: dict[Path, _ResolvedPaths]) -> _ResolvedPaths:
        """Among bases that contain the same names, prefer exact file suffixes, then a generic directory name."""
        bases = list(matches)
        bases = [
            base for base in bases if any(self._is_exact_match(row, path) for row, path in matches[base].items())
        ] or bases
        bases = [base for base in bases if not extract_keywords(base.name)] or bases

        common_rows = sorted(set.intersection(*(set(matches[base]) for base in bases)))[:_MAX_COMPARED_IMAGES]
        content_hashes = {tuple(compute_content_hash(matches[base][row]) for row in common_rows) for base in bases}
        if len(content_hashes) > 1:
            base_lines = "".join(f"\n  {base}" for base in bases[:_MAX_LISTED_DIRECTORIES])
            raise UserError(
                f"Several directories contain different images under names such as {self.image_ids[common_rows[0]]}. "
                f"Select one with --set {self._override_key}=DIR.{base_lines}"
            )
        return matches[bases[0]]

    def _is_exact_match(self, row: int, path: str) -> bool:
        """Return True if `path` has the listed file name, including its suffix."""
        file_name = self.image_ids[row].rpartition("/")[2]
        return normalize_image_id(path).lower().endswith(file_name.lower())

    def _drop_inexact_duplicates(self, resolved: _ResolvedPaths) -> _ResolvedPaths:
        """Do not resolve a missing a.png to a.jpg if another row lists a.jpg."""
        if len(set(resolved.values())) == len(resolved):
            return resolved
        row_counts = Counter(resolved.values())
        return {row: path for row, path in resolved.items() if row_counts[path] == 1 or self._is_exact_match(row, path)}


def _get_stem(file_name: str) -> str:
    """Return `file_name` in lowercase, without its suffix if that is an image suffix."""
    file_name = file_name.lower()
    return file_name.rpartition(".")[0] if file_name.endswith(IMAGE_SUFFIXES) else file_name


def _get_path_suffix(directory: str, depth: int) -> str:
    """Return the last `depth` components, in lowercase, of a directory path that ends in a slash."""
    return "/".join(directory.lower().split("/")[-1 - depth :])
