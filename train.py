"""Run `fungiclef train` without installing the package. See --help."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))

from fungiclef.cli import main

if __name__ == "__main__":
    main("train")
