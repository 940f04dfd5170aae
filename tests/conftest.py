import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from fedcore.core.errors import FedcoreError
from fedcore.local.cores import thread_limits, usable_cores
from fedcore.local.nats_server import find_server
from tests import toys
from tests.needs import REPOSITORY, lacking

THREADS = max(1, usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
os.environ.update(thread_limits(THREADS), HF_HUB_DISABLE_TELEMETRY="1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

USERS_CACHE = os.environ.get("FEDCORE_CACHE", "")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Gives the tests an empty cache, so that segments that an earlier version cached cannot let one pass."""
    os.environ["FEDCORE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_code_stays_listed():
    yield
    os.environ.pop("FEDCORE_CODE", None)


@pytest.fixture(autouse=True)
def _toys_count_afresh():
    yield
    toys.reset()


@pytest.fixture(scope="session")
def nats_server(_own_cache):
    """A supported server, as users get by default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCORE_CACHE", USERS_CACHE)  # fetch it once for the machine
        try:
            server = find_server(print, faces_network=True)
        except FedcoreError as error:
            lacking(str(error))
    os.environ["FEDCORE_NATS_SERVER"] = str(server)
    return server


@pytest.fixture(params=["usual server", "second server"])
def each_server(request, nats_server):
    return nats_server if request.param == "usual server" else request.getfixturevalue("second_server")


@pytest.fixture
def second_server():
    """The oldest server that fedcore accepts, on loopback only."""
    return Path(os.environ.get("FEDCORE_TEST_SECOND_SERVER") or lacking("FEDCORE_TEST_SECOND_SERVER is not set"))


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FEDCORE_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    return folder if folder.is_dir() else lacking("the real datasets are not here; see docs/how-to/develop-and-test.md")


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or shutil.which("google-chrome") or lacking("chromium is not installed")


@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def smooth_networks(monkeypatch):
    """Replaces ReLU by SiLU, to compare two trainings. At ReLU's kink, one rounding error changes a whole gradient."""
    import torch

    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, inputs: torch.nn.functional.silu(inputs))
