"""Builders of data directories, for the tests of dataset discovery."""

from pathlib import Path

from support import write_file

TRAIN_CSV = "filename,label\n" + "".join(f"{index}.jpg,{('cep', 'morel')[index % 2]}\n" for index in range(10))
TEST_CSV = "filename\n" + "".join(f"{index}.jpg\n" for index in range(8))
CLASS_IMAGES = ["cep/0.jpg", "morel/0.jpg"]


def create_files(root, *image_paths, **tables):
    """Create placeholder images with distinct contents, and tables, and return `root`.

    A path that ends in a slash gets 0.jpg to 9.jpg. A table name without a suffix gets .csv.
    """
    for image_path in image_paths:
        names = [f"{image_path}{index}.jpg" for index in range(10)] if image_path.endswith("/") else [image_path]
        for name in names:
            write_file(root / name, ascii(name))
    for name, text in tables.items():
        write_file(root / (name if "." in name else f"{name}.csv"), text)
    return root


def get_image_directories(dataset, split):
    return {Path(path).parent.relative_to(dataset.root).as_posix() for path in dataset.get_table(split)["path"]}


def list_missing_images(dataset, split):
    return [Path(path).name for path in dataset.get_table(split)["path"] if not Path(path).exists()]


def get_row_names(dataset, split="train"):
    """Return the class name of each row."""
    return dataset.get_table(split)["name"].tolist()


def list_class_names(dataset, split="train"):
    return sorted(set(get_row_names(dataset, split)))
