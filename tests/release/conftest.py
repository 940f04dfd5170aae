import pytest

from tests.release.stored import PLUGINS, unpack


@pytest.fixture(scope="module", autouse=True)
def _plugins():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PLUGINS)
        patch.setenv("PYTHONPATH", str(PLUGINS))
        patch.setenv("FEDCORE_PRECISION", "float32")
        yield


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A copy of 0.1.0's data that the tests of one file share."""
    return unpack(tmp_path_factory.mktemp("stored"))
