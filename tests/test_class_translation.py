"""`ClassIndex` matches classes by name."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fungiclef.class_index import ClassIndex
from fungiclef.errors import UserError


@given(st.permutations(range(5)), st.permutations(range(8)))
def test_labels_are_translated_by_name(order, candidate_ids):
    names = np.array(list("abcde"))
    target = ClassIndex.from_ids(range(4), names[:4])
    source = ClassIndex.from_ids(candidate_ids[:5], names[order])
    labels = np.array([*source.ids, -1, 99])
    expected = [index if index < 4 else -1 for index in order] + [-1, -1]
    assert target.translate_labels(labels, source).tolist() == expected

    extended = target.extend(source)
    translated_names = [extended.names_by_id[label] for label in extended.translate_labels(labels[:5], source)]
    assert translated_names == list(source.names)


def test_unnamed_class_does_not_match_a_named_class_by_id():
    target = ClassIndex.from_ids([0, 1], ["", "b"])
    source = ClassIndex.from_ids([0, 1], ["b", "c"])
    assert target.find_indices(source).tolist() == [-1, 0]
    with pytest.raises(UserError, match=r"b\.npz"):
        target.find_permutation(source, "b.npz")
