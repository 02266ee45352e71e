import numpy as np
import pytest

from fungiclef.inference.predict import TTAPredictor
from support import infer_scores


def test_interrupted_inference_resumes_without_repeating_chunks(trained_run, data_directory, tmp_path, monkeypatch):
    expected = infer_scores(trained_run, data_directory, tmp_path / "expected.csv", "--batch-size", 1)
    predict = TTAPredictor.predict
    chunk_sizes = []

    def interrupt_second_chunk(predictor, chunk, *args, **kwargs):
        chunk_sizes.append(len(chunk.rows))
        if len(chunk_sizes) == 2:
            raise KeyboardInterrupt
        return predict(predictor, chunk, *args, **kwargs)

    monkeypatch.setattr(TTAPredictor, "predict", interrupt_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        infer_scores(trained_run, data_directory, tmp_path / "resumed.csv", "--batch-size", 1)
    actual = infer_scores(trained_run, data_directory, tmp_path / "resumed.csv", "--batch-size", 1)
    np.testing.assert_array_equal(actual.logits, expected.logits)
    assert sum(chunk_sizes) - chunk_sizes[1] == len(expected.logits)
