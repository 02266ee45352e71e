import numpy as np
import pandas as pd
import pytest

from fungiclef.inference.reference_fit import fit_max_probability, select_reference_images


@pytest.mark.parametrize(
    ("correct_count", "error_count", "expected"), [(5, 0, 0.1 ** (1 / 6)), (9000, 0, 0.99), (0, 50, 0.5)]
)
def test_max_probability_is_a_lower_bound_on_validation_accuracy(correct_count, error_count, expected):
    is_correct = np.repeat([True, False], [correct_count, error_count])
    assert fit_max_probability(np.linspace(1, 0, len(is_correct)), is_correct) == pytest.approx(expected)


def test_reference_images_are_bounded_per_class_and_from_distinct_groups():
    rows = np.arange(500 * 40)
    selected = select_reference_images(pd.DataFrame({"label": rows // 40, "group": rows // 10}))
    assert len(selected) == selected["group"].nunique() == 500 * 4
