import pytest

from tests.concepts.conftest import _plugins, run  # noqa: F401
from tests.concepts.tiles import write_tiles

PALETTES = {"cat": ["red", "yellow", "white", "blue"], "dog": ["green", "cyan", "blue", "white"]}


@pytest.fixture(scope="session")
def tiled(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    return {
        site: write_tiles(root / site, PALETTES, count, count) for site, count in {"a": 30, "b": 45, "c": 60}.items()
    }


@pytest.fixture
def _quick_redelivery(monkeypatch):
    """A stopped worker's last poll may take a task with it."""
    monkeypatch.setattr("fedcore.bus.streams.ACK_WAIT", 1)
