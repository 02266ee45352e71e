import pytest

from fungiclef.data.annotations import read_annotations
from fungiclef.data.poison_list import read_poisonous_ids
from fungiclef.errors import UserError
from support import get_warnings, write_file

CLASS_NAMES = {0: "Amanita phalloides (Fr.) Link", 1: "Boletus edulis", 2: "Amanita muscaria var. formosa"}
POLARITY_CASES = [
    ("poisonous", "1", "0"),
    ("poisonous", "1.0e+00", "0.0"),
    ("Toxic", "yes", "no"),
    ("edibility", "no", "yes"),
    ("edible", "0", "1"),
    ("is_edible", "FALSE", "TRUE"),
    ("non-toxic", "n", "y"),
    ("edible", "Deadly poisonous", "edible"),
    ("poisonous", "toxic", "non-toxic"),
    ("status", "p", "e"),
]


@pytest.mark.parametrize(("header", "poisonous", "edible"), POLARITY_CASES)
def test_header_sets_polarity_of_list(header, poisonous, edible, tmp_path):
    text = f"species,{header}\nAmanita phalloides,{poisonous}\nBoletus edulis,{edible}\n"
    assert read_poisonous_ids(write_file(tmp_path / "list.csv", text), CLASS_NAMES) == {0}


@pytest.mark.parametrize(("header", "poisonous", "edible"), POLARITY_CASES)
def test_header_sets_polarity_of_training_column(header, poisonous, edible, tmp_path):
    path = write_file(tmp_path / "train.csv", f"path,label,{header}\na.jpg,0,{poisonous}\nb.jpg,1,{edible}\n")
    assert read_annotations(path, {"poisonous": header})["poisonous"].tolist() == [True, False]


def test_blank_status_is_rejected(tmp_path):
    assert read_poisonous_ids(write_file(tmp_path / "complete.csv", "class_id,poisonous\n0,1\n1,0\n")) == {0}
    with pytest.raises(UserError, match="line 3: poisonous ''"):
        read_poisonous_ids(write_file(tmp_path / "blank.csv", "class_id,poisonous\n0,1\n1,\n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("species,edibility\nAmanita phalloides,1\n", "edibility '1'"),
        ("species,status\nAmanita phalloides,yes\n", "status 'yes'"),
        ("species,poisonous\nAmanita phalloides,0.3\n", "'0.3'"),
        ("species,edibility\nAmanita phalloides,inedible\n", "'inedible'"),
        ("species,poisonous\nBoletus edulis,1\nBoletus edulis,0\n", "Boletus edulis"),
        ("edible\nBoletus edulis\n", "edible"),
        ("poisonous\n1\n0\n0\n", "class_id"),
        ("class_id,species,poisonous\n1,Galerina marginata,1\n", "Galerina marginata"),
        ("class_id,species,poisonous\n0,,1\n1,Boletus edulis,0\n", "name"),
    ],
)
def test_ambiguous_list_is_rejected(text, expected, tmp_path):
    with pytest.raises(UserError, match=expected):
        read_poisonous_ids(write_file(tmp_path / "list.csv", text), CLASS_NAMES)


@pytest.mark.parametrize(
    "name",
    [
        "Amanita phaloides",
        "Amantia phalloides",
        "A. phalloides",
        "Amanita spp.",
        "Amanita phalloides var. alba",
        "Death cap (Amanita phalloides)",
    ],
)
def test_near_miss_is_rejected_with_closest_class(name, tmp_path):
    path = write_file(tmp_path / "list.csv", f"species,poisonous\n{name},1\nBoletus edulis,0\n")
    with pytest.raises(UserError, match=r"Amanita phalloides \(Fr.\) Link"):
        read_poisonous_ids(path, CLASS_NAMES)


def test_species_covers_its_varieties_and_unmatched_species_warns(tmp_path, caplog):
    path = write_file(tmp_path / "list.txt", "Amanita muscaria\nAmanita pantherina\nBoletus luridus\n")
    assert read_poisonous_ids(path, CLASS_NAMES) == {2}
    (warning,) = get_warnings(caplog)
    assert "Amanita pantherina" in warning


def test_similar_name_is_accepted_if_class_is_listed(tmp_path):
    path = write_file(tmp_path / "list.csv", "species,poisonous\nBoletus edulus,1\nBoletus edulis,0\n")
    assert read_poisonous_ids(path, CLASS_NAMES) == set()
