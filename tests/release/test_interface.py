"""Every command, flag, field and Python name of 0.1.0 still exists."""

import pytest

from tests.release.interface import KINDS
from tests.release.stored import recorded


@pytest.mark.parametrize("kind", KINDS)
def test_no_public_name_is_gone(kind):
    assert (then := set(recorded("interface")[kind]))
    assert then - set(KINDS[kind]()) == set()
