import hashlib
import shutil
import tarfile
from pathlib import Path

import pytest

from fedcore.errors import FedcoreError, InputError
from fedcore.local import nats_server as finder
from tests.needs import lacking
from tests.web import serving


@pytest.fixture
def bare_machine(nats_server, tmp_path, monkeypatch):
    usable = finder._is_usable
    monkeypatch.delenv("FEDCORE_NATS_SERVER")
    monkeypatch.setenv("FEDCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(finder, "_is_usable", lambda path: path.is_relative_to(tmp_path) and usable(path))


@pytest.fixture
def release(bare_machine, nats_server, tmp_path, monkeypatch):
    """A copy of the NATS project's release page, on a machine without apt."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    name = f"nats-server-{finder.RELEASE}-darwin-arm64"
    (folder := tmp_path / "site" / finder.RELEASE).mkdir(parents=True)
    with tarfile.open(archive := folder / f"{name}.tar.gz", "w:gz", compresslevel=1, dereference=True) as packed:
        packed.add(nats_server, f"{name}/nats-server")
    (folder / "SHA256SUMS").write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n")
    with serving(folder.parent) as address:
        monkeypatch.setattr(finder, "RELEASES", address)
        yield archive


def test_a_release_is_fetched_once_and_announced(release, tmp_path):
    said = []
    assert finder.find_server(said.append) == tmp_path / "cache/bin/nats-server"
    release.unlink()
    assert finder.server_version(finder.find_server(said.append)) >= (2, 9)
    assert len(said) == 1


def test_a_release_that_fails_its_checksum_is_not_kept(release, tmp_path):
    release.write_bytes(release.read_bytes() + b"\0")
    with pytest.raises(FedcoreError, match=r"(?s)published checksum.*Install it with: brew install nats-server"):
        finder.find_server(print)
    assert not list((tmp_path / "cache/bin").iterdir())


def test_the_distributions_package_is_unpacked_into_the_cache(bare_machine, tmp_path, monkeypatch):
    if not shutil.which("apt-get"):
        lacking("there is no apt")
    monkeypatch.setattr(finder, "from_release", lambda: pytest.fail("apt should have sufficed"))
    assert finder.find_server(print) == tmp_path / "cache/bin/nats-server"


@pytest.mark.parametrize(("prints", "message"), [("nats-server: v2.8.4", "too old"), ("hello", "is not nats-server")])
def test_a_wrong_setting_is_not_passed_over(tmp_path, monkeypatch, prints, message):
    program = Path(tmp_path, "server")
    program.write_text(f"#!/bin/sh\necho '{prints}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("FEDCORE_NATS_SERVER", str(program))
    with pytest.raises(InputError, match=message):
        finder.find_server(print)
