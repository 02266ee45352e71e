import shutil

import numpy as np
import pytest

from fungiclef.data.image_io import decode_image
from fungiclef.errors import Paused
from fungiclef.inference import embed, engine
from fungiclef.inference.embed import compute_image_keys, extract_embeddings
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.io import compute_content_hashes
from support import CPU_RUNTIME, get_warnings


def test_embeddings_omit_unreadable_images_and_match_those_of_scoring(model, test_table, caplog):
    table = test_table[:12].copy()
    table.loc[3, "path"] = "missing.jpg"
    readable_table, embeddings = extract_embeddings(model, table, CPU_RUNTIME)
    assert readable_table["path"].tolist() == table["path"].drop(3).tolist()
    assert ["missing.jpg" in warning for warning in get_warnings(caplog)] == [True]
    scores = predict_scores([model], readable_table, CPU_RUNTIME, PredictOptions("centre", embeddings=True))
    np.testing.assert_allclose(embeddings, scores.embeddings, atol=2e-3)


@pytest.mark.usefixtures("cache_directory")
def test_paused_extraction_resumes_after_the_images_are_moved(model, test_table, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "get_chunk_size", lambda *_: 5)
    table = test_table[:12]
    with pytest.raises(Paused, match="5 of 12"):
        extract_embeddings(model, table[::-1], CPU_RUNTIME, should_stop=lambda: True)

    moved_table = table.assign(path=[shutil.copy(path, tmp_path) for path in table["path"]])
    decoded_paths = []

    def read_image(path, min_size):
        decoded_paths.append(path)
        return decode_image(path, min_size)

    _, resumed = extract_embeddings(model, moved_table, CPU_RUNTIME, should_stop=lambda: False, read_image=read_image)
    # The second chunk is partly cached, and the third entirely.
    assert sorted(decoded_paths) == sorted(moved_table["path"][:10])
    _, expected = extract_embeddings(model, table, CPU_RUNTIME)
    np.testing.assert_allclose(resumed, expected, atol=2e-3)


def test_color_converted_images_have_separate_cache_keys(model, test_table, monkeypatch):
    table = test_table[:2]
    paths = table["path"].tolist()
    monkeypatch.setattr(embed, "needs_color_conversion", lambda path: path == paths[1])
    keys = compute_image_keys(table, engine.BatchRunner(model, table, CPU_RUNTIME))
    assert (keys == compute_content_hashes(paths)).tolist() == [True, False]
