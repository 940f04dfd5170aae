import os
import sys
from pathlib import Path


def real_data(name: str) -> Path:
    folder = Path(os.environ.get("FEDCORE_TEST_DATA", "../shared/data"), name).resolve()
    if not folder.is_dir():
        sys.exit(f"{folder} is not here. docs/development.md says what FEDCORE_TEST_DATA must hold.")
    return folder
