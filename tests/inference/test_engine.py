import numpy as np
import pytest
import torch

from fungiclef import scores
from fungiclef.inference.engine import InferenceOutputs, split_batches
from fungiclef.runtime import Runtime
from support import CPU_RUNTIME


@pytest.mark.parametrize(
    ("image_count", "expected_sizes"), [(1, [1]), (5, [2, 2, 1]), (12, [4, 4, 4]), (13, [3, 2, 2, 2, 2, 2])]
)
def test_cpu_batches_are_balanced_across_cores(image_count, expected_sizes, monkeypatch):
    monkeypatch.setattr(Runtime, "num_cpu_cores", 3)
    batches = split_batches(torch.arange(image_count), 4, CPU_RUNTIME)
    assert list(map(len, batches)) == expected_sizes
    assert torch.cat(batches).tolist() == list(range(image_count))


def test_outputs_are_sorted_by_row_and_omit_unfinished_rows():
    row_size = next(scores.iter_row_blocks(1, 1)).stop // 2  # two rows per block
    outputs = InferenceOutputs(9)
    for rows in (np.array([8, 2, 5]), np.array([1, 6])):
        outputs.add(rows, {"values": np.repeat(np.int8(rows)[:, None], row_size, axis=1)})
    rows, arrays = outputs.finalize()
    assert rows.tolist() == [1, 2, 5, 6, 8]
    assert (arrays["values"] == rows[:, None]).all()
