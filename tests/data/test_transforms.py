import numpy as np
import pytest

from fungiclef.data.transforms import RANDAUGMENT_OPS


@pytest.mark.parametrize("operation", RANDAUGMENT_OPS)
def test_randaugment_operation_returns_a_modified_copy(operation):
    original = np.random.default_rng(0).integers(20, 170, size=(80, 120, 3), dtype=np.uint8)
    image = original.copy()
    augmented = operation(image, 0.9)
    assert augmented.dtype == np.uint8
    assert augmented.shape == original.shape
    assert (augmented != original).any()
    np.testing.assert_array_equal(image, original)
