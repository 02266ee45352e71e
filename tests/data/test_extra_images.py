from data_support import create_files
from fungiclef.class_index import Classes, match_names
from fungiclef.data.extra_images import get_source_observation_ids, read_extra_images


def test_extra_images_are_joined_by_name_with_prefixed_ids(tmp_path):
    classes = Classes([4, 9], ["Amanita muscaria (L.) Lam.", "Boletus edulis Bull."], [1, 1])
    create_files(tmp_path, "boletus_edulis/0.jpg", "Amanita muscarea/0.jpg")
    table, notes = read_extra_images(tmp_path, classes, {"label": "x"})
    assert table["image_id"].tolist() == table["observation"].tolist() == ["extra/boletus_edulis/0.jpg"]
    assert table["label"].tolist() == [9]
    assert get_source_observation_ids(table).tolist() == ["boletus_edulis/0.jpg"]
    assert "Amanita muscarea" in notes[1]
    assert "Amanita muscaria (L.) Lam." in notes[1]


def test_names_match_without_authors_only_if_unambiguous():
    class_names = {
        0: "Amanita muscaria (L.) Lam.",
        1: "Amanita muscaria var. formosa Pers.",
        2: "Mycena pura L.",
        3: "Mycena pura Fr.",
    }
    expected = {"amanita_muscaria": 0, "Amanita muscaria (L.) Lam. var. formosa": 1, "Mycena pura Fr.": 3}
    assert match_names([*expected, "Mycena pura", "Amanita"], class_names) == expected
