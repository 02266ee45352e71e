"""The script.py of a FungiCLEF 2024 submission. It extracts the test images and writes ./submission.csv.

To test it locally, pass an archive of images: python script.py private_testset.zip
"""

import os
import runpy
import shutil
import sys
import sysconfig
import tempfile
import time
import zipfile
from pathlib import Path

CHECKPOINT_FILE = "model.safetensors"
PACKAGES_FILE = "packages.zip"
PLUGIN_DIRECTORY = "fungiclef-plugins"  # in PACKAGES_FILE
TEST_TABLE_FILE = "FungiCLEF2024_TestMetadata.csv"
SUBMISSION_FILE = "submission.csv"
TEST_ARCHIVE_PATH = "/tmp/data/private_testset.zip"
TIME_LIMIT_MINUTES = 110  # The server allows 120.


def main() -> None:
    start_time = time.monotonic()
    script_directory = Path(__file__).resolve().parent
    archive_path = Path(sys.argv[1] if len(sys.argv) > 1 else TEST_ARCHIVE_PATH).resolve()
    missing_paths = [path for path in (script_directory / TEST_TABLE_FILE, archive_path) if not path.is_file()]
    if missing_paths:
        sys.exit(f"error: File not found: {missing_paths[0]}.")
    with zipfile.ZipFile(archive_path) as archive:
        archive.extractall(archive_path.parent)

    with tempfile.TemporaryDirectory() as temporary_directory:
        extract_packages(script_directory / PACKAGES_FILE, temporary_directory)
        os.environ.update(FUNGICLEF_CACHE=f"{temporary_directory}/cache", HF_HUB_OFFLINE="1")
        output_path = f"{temporary_directory}/output/{SUBMISSION_FILE}"
        remaining_minutes = max(1, TIME_LIMIT_MINUTES - (time.monotonic() - start_time) / 60)
        sys.argv[1:] = [
            "infer",
            *("--ckpt", str(script_directory / CHECKPOINT_FILE)),
            *("--data", str(script_directory)),
            *("--set", "edition=2024"),
            *("--set", f"test_table={TEST_TABLE_FILE}"),
            *("--set", f"test_photos={archive_path.with_suffix('')}"),
            *("--minutes", str(remaining_minutes)),
            *("--out", output_path),
            *(f"--plugin={path}" for path in sorted(Path(temporary_directory, PLUGIN_DIRECTORY).glob("*.py"))),
        ]
        runpy.run_module("fungiclef", run_name="__main__")  # equivalent to python -m fungiclef
        # The scores and the submission record contain local paths, so a local test must not add them to the upload.
        shutil.copyfile(output_path, SUBMISSION_FILE)


def extract_packages(archive_path: Path, directory: str) -> None:
    """Add the bundled packages to `sys.path`. If they were built for another Python, the server's take precedence."""
    with zipfile.ZipFile(archive_path) as archive:
        archive.extractall(directory)
        bundled_abi = archive.comment.decode()
    running_abi = sysconfig.get_config_var("EXT_SUFFIX")
    if bundled_abi == running_abi:
        sys.path.insert(0, directory)
    else:
        print(f"warning: The packages were built for {bundled_abi}, but this Python requires {running_abi}.")
        sys.path.append(directory)


if __name__ == "__main__":
    main()
