"""Detection of extra and pseudo-labeled images that duplicate the dataset's labeled images."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pandas as pd

from fungiclef.data.extra_images import get_source_observation_ids
from fungiclef.data.image_io import ImageDecodeError, decode_image
from fungiclef.data.splits import match_observations_by_hash

# Seven significant digits, or a hash. Counters such as 1, IMG_1234 and 00000017 recur in unrelated collections.
_UNIQUE_TOKEN = re.compile(r"[1-9]\d{6,}|(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{12,}")
_THUMBNAIL_SIZE = 16
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_SEARCH_SIZE = 4
_SEARCH_CANDIDATE_COUNT = 4
_MAX_SEARCH_DISTANCE = 24  # Euclidean, over the 16 gray levels of a search vector
_MAX_RMS_DIFFERENCE = 6  # of pixel values from 0 to 255
_MIN_CORRELATION = 0.98
_MIN_CONTRAST = 2  # the standard deviation below which a thumbnail is blank and identifies nothing


class ThumbnailCache:
    """Thumbnails by image path, so that folds and sweeps decode each image once."""

    def __init__(self) -> None:
        self._thumbnails: dict[str, np.ndarray] = {}

    def load_thumbnails(self, paths: Sequence[str]) -> np.ndarray:
        """Return uint8 RGB thumbnails of shape (len(paths), size, size, 3)."""
        missing_paths = [path for path in paths if path not in self._thumbnails]
        with ThreadPoolExecutor() as executor:
            self._thumbnails.update(zip(missing_paths, executor.map(_create_thumbnail, missing_paths), strict=True))
        return np.stack([self._thumbnails[path] for path in paths])


def find_leaked_rows(
    added: pd.DataFrame, labeled: pd.DataFrame, validation_paths: Sequence[str], thumbnail_cache: ThumbnailCache
) -> np.ndarray:
    """Return a mask of the rows of `added` whose observation duplicates one of `labeled`.

    Args:
        added: Extra or pseudo-labeled rows.
        labeled: The train and val rows. They are compared by bytes, observation id and file name.
        validation_paths: The images that the run is scored on. They are also compared by pixels.
        thumbnail_cache: The cache for that comparison.
    """
    if added.empty:
        return np.zeros(0, bool)
    is_leaked = match_observations_by_hash(added, labeled["content_hash"].to_numpy())
    is_leaked = is_leaked | _match_observation_ids(added, labeled) | _match_file_names(added, labeled)
    if len(validation_paths) and not is_leaked.all():
        queries = thumbnail_cache.load_thumbnails(added["path"][~is_leaked].tolist())
        is_leaked[~is_leaked] = _match_thumbnails(queries, thumbnail_cache.load_thumbnails(validation_paths))
    return added["observation"].isin(added["observation"][is_leaked]).to_numpy()


def _match_observation_ids(added: pd.DataFrame, labeled: pd.DataFrame) -> np.ndarray:
    """Match a unique id alone, and a short id or an id inside a file name only together with the label."""
    # Without an observation column, a row's observation is only its file name.
    labeled = labeled[labeled["observation"] != labeled["image_id"]]
    labeled_ids = set(labeled["observation"])
    labeled_pairs = set(zip(labeled["observation"], labeled["label"], strict=True))

    def is_match(observation_id: str, stem: str, label: int) -> bool:
        if observation_id in labeled_ids and _UNIQUE_TOKEN.search(observation_id.casefold()):
            return True
        return any((key, label) in labeled_pairs for key in (observation_id, *_UNIQUE_TOKEN.findall(stem)))

    observation_ids = get_source_observation_ids(added).where(added["observation"] != added["image_id"], "")
    return np.array(list(map(is_match, observation_ids, _get_stems(added), added["label"])), bool)


def _match_file_names(added: pd.DataFrame, labeled: pd.DataFrame) -> np.ndarray:
    """Match names that have a unique token and occur once in `labeled`, whatever their case and extension."""
    unique_stems = {stem for stem in _get_stems(labeled).drop_duplicates(keep=False) if _UNIQUE_TOKEN.search(stem)}
    return _get_stems(added).isin(unique_stems).to_numpy()


def _get_stems(table: pd.DataFrame) -> pd.Series:
    return table["image_id"].str.replace(r"^.*/|\.[A-Za-z]\w{2,3}$", "", regex=True).str.casefold()


def _create_thumbnail(path: str) -> np.ndarray:
    try:
        image = decode_image(path, _THUMBNAIL_SIZE)
    except ImageDecodeError:
        return np.zeros((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 3), np.uint8)
    return cv2.resize(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)


def _match_thumbnails(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of the `queries` that equal one of `references` up to encoding, size and orientation."""
    from scipy.spatial import KDTree  # slow to import, and most runs add no images

    tree = KDTree(_compute_search_vectors(references))
    is_match = np.zeros(len(queries), bool)
    # A converter that drops the EXIF orientation leaves the copy rotated or flipped.
    for flipped in (queries, queries[:, :, ::-1]):
        for rotation in range(4):
            rotated = np.rot90(flipped, rotation, axes=(1, 2))
            distances, neighbors = tree.query(
                _compute_search_vectors(rotated), _SEARCH_CANDIDATE_COUNT, distance_upper_bound=_MAX_SEARCH_DISTANCE
            )
            for row, rank in zip(*np.nonzero(np.isfinite(distances)), strict=True):
                is_match[row] = is_match[row] or _is_same_image(rotated[row], references[neighbors[row, rank]])
    return is_match


def _compute_search_vectors(thumbnails: np.ndarray) -> np.ndarray:
    """Return the gray level of each cell of a coarse grid, with shape (len(thumbnails), cells)."""
    return (_pool_cells(thumbnails) @ _LUMA_WEIGHTS).reshape(len(thumbnails), -1)


def _pool_cells(thumbnails: np.ndarray) -> np.ndarray:
    cell_size = _THUMBNAIL_SIZE // _SEARCH_SIZE
    return thumbnails.reshape(-1, _SEARCH_SIZE, cell_size, _SEARCH_SIZE, cell_size, 3).mean((2, 4), np.float32)


def _is_same_image(first: np.ndarray, second: np.ndarray) -> bool:
    # JPEG keeps color at a lower resolution than luma, so color is compared on the coarse grid.
    first_luma = (first @ _LUMA_WEIGHTS).ravel()
    second_luma = (second @ _LUMA_WEIGHTS).ravel()
    differences = (first_luma - second_luma, _pool_cells(first) - _pool_cells(second))
    if any(np.sqrt(np.mean(difference**2)) > _MAX_RMS_DIFFERENCE for difference in differences):
        return False
    if min(first_luma.std(), second_luma.std()) < _MIN_CONTRAST:
        return False
    return bool(np.corrcoef(first_luma, second_luma)[0, 1] >= _MIN_CORRELATION)
