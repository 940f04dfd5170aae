import os
from pathlib import Path

import pytest

from tests.kube.server import api_server
from tests.needs import lacking


@pytest.fixture(scope="session")
def _api_server(tmp_path_factory):
    programs = os.environ.get("FEDCORE_TEST_KUBERNETES") or lacking("FEDCORE_TEST_KUBERNETES is not set")
    with api_server(Path(programs).absolute(), tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture
def kube(_api_server):
    _api_server.enter_a_new_namespace()
    return _api_server
