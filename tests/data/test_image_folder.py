import pytest

from data_support import CLASS_IMAGES, create_files, list_class_names
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError


@pytest.mark.parametrize(
    "pattern",
    [
        "{}/a.jpg",
        "{}/a.HEIC",
        "{}/a.avif",
        "images/{}/a.jpg",
        "{}/images/a.jpg",
        "{}/2019-09-14/a.jpg",
        "{}/train/a.jpg",
        "download/seg_train/seg_train/{}/a.jpg",
        "Fungi/Basidiomycota/{}/a.jpg",
    ],
)
def test_species_directory_is_class_at_any_depth(pattern, tmp_path):
    species = ["Amanita muscaria", "Boletus edulis"]
    create_files(tmp_path, *map(pattern.format, species))
    assert list_class_names(Dataset(tmp_path)) == species


def test_kingdom_directories_are_not_classes(tmp_path):
    create_files(tmp_path, "Fungi/cep/a.jpg", "Fungi/morel/a.jpg", "Protozoa/slime/a.jpg")
    assert list_class_names(Dataset(tmp_path)) == ["cep", "morel", "slime"]


def test_ambiguous_nesting_requires_class_level(tmp_path):
    create_files(tmp_path, "Amanita/alba/a.jpg", "Russula/alba/a.jpg")
    with pytest.raises(UserError, match=r"class_level.*\n  1: Amanita, Russula\n  2: alba"):
        Dataset(tmp_path).get_table("train")
    assert list_class_names(Dataset(tmp_path, {"class_level": "1,2"})) == ["Amanita alba", "Russula alba"]
    assert list_class_names(Dataset(tmp_path, inherited_overrides={"class_level": "1"})) == ["Amanita", "Russula"]


def test_numeric_directory_names_are_class_ids(tmp_path):
    create_files(tmp_path, *(f"{class_id}/a.jpg" for class_id in range(12)))
    table = Dataset(tmp_path).get_table("train")
    assert table["label"].tolist() == table["name"].astype(int).tolist()


def test_class_list_and_unsorted_directory_do_not_change_classes(tmp_path):
    create_files(tmp_path, *CLASS_IMAGES, "unsorted/", species="id,species\n0,a\n1,b\n")
    assert list_class_names(Dataset(tmp_path)) == ["cep", "morel"]


def test_class_may_be_named_train(tmp_path):
    create_files(tmp_path, "bus/", "ship/", "train/")
    assert list_class_names(Dataset(tmp_path)) == ["bus", "ship", "train"]


def test_system_files_and_symlink_cycles_are_ignored(tmp_path):
    system_files = ["cep/._0.jpg", "cep/@eaDir/0.jpg/SYNOPHOTO_THUMB_M.jpg", "$RECYCLE.BIN/a.jpg", "cep/Folder.jpg"]
    create_files(tmp_path, *CLASS_IMAGES, *system_files)
    (tmp_path / "cep" / "all").symlink_to(tmp_path)
    assert Dataset(tmp_path).get_table("train")["image_id"].tolist() == CLASS_IMAGES


def test_cub_layout_is_closed_set(tmp_path):
    lists = {
        "images.txt": "1 a/1.jpg\n2 a/2.jpg\n",
        "image_class_labels.txt": "1 1\n2 1\n",
        "classes.txt": "1 a\n",
        "train_test_split.txt": "1 1\n2 0\n",
    }
    dataset = Dataset(create_files(tmp_path, "images/a/1.jpg", "images/a/2.jpg", **lists))
    assert dataset.get_table("test")["image_id"].tolist() == ["a/2.jpg"]
    assert not dataset.edition.open_set
