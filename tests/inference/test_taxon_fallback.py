import numpy as np
import pytest

from fungiclef.class_index import Classes
from fungiclef.inference.taxon_fallback import Taxon, TaxonGroups, TaxonSelector

CLASSES = Classes(
    ids=[0, 1, 2, 3, 4, 5],
    names=["Amanita fulva", "Amanita rubescens", "Amanita virosa", "Russula vesca", "Lactarius rufus", "morel"],
    counts=[],
    poisonous=[False, False, True, False, False, False],
    taxonomy={"family": ["Amanitaceae"] * 3 + ["Russulaceae"] * 2 + [""]},
)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.6, 0.4, 0, 0, 0, 0], Taxon("Amanita fulva", "species", 0.6)),
        ([0, 0.4, 0.6, 0, 0, 0], Taxon("Amanita virosa", "species", 0.6, ("Amanita virosa",))),
        ([0.5, 0.25, 0, 0.25, 0, 0], Taxon("Amanita", "genus", 0.75, ("Amanita virosa",))),
        ([0.25, 0, 0, 0.25, 0.5, 0], Taxon("Russulaceae", "family", 0.75)),
        ([0.25, 0, 0, 0.25, 0, 0.5], None),
    ],
)
@pytest.mark.parametrize("unknown_probability", [0, np.nan])
def test_lowest_probable_rank_is_selected(probabilities, expected, unknown_probability):
    assert TaxonSelector(CLASSES).select_taxon(np.array(probabilities), unknown_probability) == expected


def test_classes_without_a_taxon_do_not_form_one():
    selector = TaxonSelector(Classes([4, 5, 6], ["", "", ""], []))
    assert selector.select_taxon(np.array([0.4, 0.3, 0.3]), 0) is None
    assert selector.select_taxon(np.array([0.1, 0.8, 0.1]), 0) == Taxon("class 5", "species", 0.8)


@pytest.mark.parametrize(
    ("taxa", "expected"),
    [
        (["A", "B", "C", "D"], [0.2, 0.2, 0.1, 0.1]),  # A new species is probably of a new taxon.
        (["A", "A", "A", "A"], [0.6]),  # The model predicts A for any image.
        (["A", "A", "B", "B"], [0.4 + 0.2 * 2 / 3, 0.2 + 0.2 / 3]),
    ],
)
def test_unknown_probability_is_shared_by_the_coverage_of_the_taxa(taxa, expected):
    assert TaxonGroups(taxa).predict_proba(np.array([0.2, 0.2, 0.1, 0.1]), 0.4) == pytest.approx(expected)
