import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parent.parent


def lacking(reason):
    """Skips a test that needs something that pip cannot install. In CI, which must have it, the test fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
