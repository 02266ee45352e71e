"""Builders for the tests of the API, the command line and the recipes."""

import shutil

from fungiclef.data.dataset import Dataset
from support import write_file

# A script prefix that reports and blocks any network access.
BLOCK_NETWORK_SCRIPT = """
import sys
def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("NETWORK", arguments)
        raise OSError("offline")
sys.addaudithook(block_network)
"""


def write_layout(data_directory, output_directory, layout):
    """Copy a dataset into another layout, which maps each split to (table path, image directory, column names)."""
    dataset = Dataset(data_directory)
    for split, (table_path, image_directory, column_names) in layout.items():
        table = dataset.get_table(split)
        renamed_table = table.filter(column_names).rename(columns=column_names)
        write_file(output_directory / table_path, renamed_table.to_csv(index=False))
        (output_directory / image_directory).mkdir(parents=True, exist_ok=True)
        for image_id, path in zip(table["image_id"], table["path"], strict=True):
            shutil.copy(path, output_directory / image_directory / image_id.replace(".JPG", ".jpg"))
    return output_directory
