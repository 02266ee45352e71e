from pathlib import Path

from fungiclef.data.checks import check_dataset
from fungiclef.data.dataset import Dataset

JPEG_START_OF_SCAN = b"\xff\xda"


def test_check_decodes_jpegs_with_valid_headers(data_copy):
    undecodable_path, truncated_path = map(Path, Dataset(data_copy).get_table("train")["path"][:2])
    content = undecodable_path.read_bytes()
    undecodable_path.write_bytes(content[: content.index(JPEG_START_OF_SCAN) + 20])
    truncated_path.write_bytes(truncated_path.read_bytes()[:-200])

    result = check_dataset(Dataset(data_copy))

    assert result.unreadable_paths == {str(undecodable_path)}
    warnings = " ".join(result.warnings)
    assert undecodable_path.name in warnings
    assert truncated_path.name in warnings
