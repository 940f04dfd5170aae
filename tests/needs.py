import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parent.parent


def lacking(reason):
    """Something that pip cannot install is absent. CI must have it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
