import hashlib
import shutil
import subprocess
import tarfile

import pytest

from fedcore.core.errors import FedcoreError, InputError
from fedcore.local import nats_server as finder
from fedcore.local.broker import Broker
from fedcore.local.deployment import Deployment, Logins
from tests.needs import lacking
from tests.web import serving


def write_server(path, prints):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{prints}'\n")
    path.chmod(0o755)
    return path


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """It has no server but those that a test puts at `tmp_path / "installed"`. All downloads are from that folder."""
    monkeypatch.delenv("FEDCORE_NATS_SERVER", raising=False)
    monkeypatch.setenv("FEDCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(finder, "_places", lambda: [tmp_path / "installed", tmp_path / "cache/bin/nats-server"])
    with serving(tmp_path) as address:
        monkeypatch.setattr(finder, "RELEASES", address)
        yield address


@pytest.fixture
def offline(bare_machine, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


def publish(folder, platform):
    """A release page, with an archive and the list of checksums that matches it."""
    name = f"nats-server-{finder.RELEASE}-{platform}"
    (page := folder / finder.RELEASE).mkdir()
    with tarfile.open(archive := page / f"{name}.tar.gz", "w:gz") as packed:
        packed.add(write_server(folder / "built", "nats-server: v2.15.1"), f"{name}/nats-server")
    (page / "SHA256SUMS").write_text(f"{digest(archive)}  {archive.name}\n")
    return archive


def test_the_pinned_release_is_fetched_once_and_announced(offline, tmp_path, monkeypatch):
    archive, said = publish(tmp_path, "linux-amd64"), []
    monkeypatch.setitem(finder.RELEASE_SHA256, "linux-amd64", digest(archive))
    assert finder.find_server(said.append, faces_network=True) == tmp_path / "cache/bin/nats-server"
    archive.unlink()
    assert finder.server_version(finder.find_server(said.append)) == (2, 15, 1)
    assert len(said) == 1


@pytest.mark.parametrize("faces_network", [True, False])
def test_a_release_that_matches_only_the_checksum_beside_it_is_not_kept(offline, tmp_path, faces_network):
    publish(tmp_path, "linux-amd64")
    with pytest.raises(FedcoreError, match=r"(?s)not match its pinned checksum.*set FEDCORE_NATS_SERVER"):
        finder.find_server(print, faces_network)
    assert not list((tmp_path / "cache/bin").iterdir())


def test_a_release_without_a_pinned_checksum_serves_loopback_only(offline, tmp_path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    archive = publish(tmp_path, "darwin-amd64")
    archive.write_bytes((whole := archive.read_bytes()) + b"\0")
    with pytest.raises(FedcoreError, match="not match its published checksum"):
        finder.find_server(print)
    archive.write_bytes(whole)
    assert finder.server_version(finder.find_server(print)) == (2, 15, 1)
    with pytest.raises(FedcoreError, match="brew install nats-server"):
        finder.find_server(print, faces_network=True)


@pytest.fixture
def debian(bare_machine):
    if not shutil.which("apt-get"):
        lacking("there is no apt")


def test_a_server_that_cannot_sync_gives_way_to_debians_supported_one(debian, tmp_path):
    """This one asks the real mirror."""
    write_server(tmp_path / "cache/bin/nats-server", "nats-server: v2.9.10")
    assert finder.server_version(finder.find_server(print)) >= (2, 14)


def test_a_package_is_taken_only_with_its_pinned_checksum(debian, bare_machine, tmp_path, monkeypatch):
    write_server(tmp_path / "package/usr/sbin/nats-server", "nats-server: v2.15.1")
    (tmp_path / "package/DEBIAN").mkdir(mode=0o755)
    (tmp_path / "package/DEBIAN/control").write_text("Package: nats-server\nVersion: 1\nArchitecture: all\n")
    (package := tmp_path / finder.PACKAGE.format(machine="amd64")).parent.mkdir(parents=True)
    subprocess.run(["dpkg-deb", "--build", tmp_path / "package", package], check=True)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(finder, "_debian_mirror", lambda: bare_machine)
    with pytest.raises(FedcoreError, match="from debian: the package does not match its pinned checksum"):
        finder.find_server(print, faces_network=True)
    monkeypatch.setitem(finder.PACKAGE_SHA256, "amd64", digest(package))
    assert finder.find_server(print, faces_network=True) == tmp_path / "cache/bin/nats-server"


def test_once_debian_has_dropped_the_pinned_package_its_signed_successor_is_taken(debian, monkeypatch):
    """This one asks the real mirror."""
    monkeypatch.setattr(finder, "PACKAGE_SHA256", {})
    assert finder.server_version(finder.find_server(print, faces_network=True)) >= (2, 14)


@pytest.mark.parametrize(("version", "is_warned"), [("2.9.10", True), ("2.10.27", False)])
def test_offline_an_old_server_serves_loopback_but_no_network(offline, tmp_path, version, is_warned):
    old, said = write_server(tmp_path / "installed", f"nats-server: v{version}"), []
    assert finder.find_server(said.append) == old
    assert any("a power cut can lose" in line for line in said) == is_warned
    with pytest.raises(FedcoreError, match=r"(?s)2.14 or later.*no security fixes.*linux-amd64.tar.gz \(SHA-256 "):
        finder.find_server(print, faces_network=True)


def test_the_newest_server_on_the_machine_is_taken(offline, tmp_path):
    write_server(tmp_path / "installed", "nats-server: v2.10.27")
    newest = write_server(tmp_path / "cache/bin/nats-server", "nats-server: v2.14.0")
    assert finder.find_server(pytest.fail) == newest


def test_configuring_the_broker_asks_for_its_version_once(tmp_path):
    server = write_server(tmp_path / "server", "nats-server: v2.15.1")
    server.write_text(f"{server.read_text()}echo asked >>'{tmp_path}/calls'\n")
    Deployment(tmp_path, Logins.fresh([])).broker(server)
    assert (tmp_path / "calls").read_text() == "asked\n"


def test_an_old_server_that_is_asked_for_never_faces_a_network(second_server, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCORE_NATS_SERVER", str(second_server))
    assert finder.find_server((said := []).append) == second_server
    assert "a power cut can lose" in said[0]
    with pytest.raises(InputError, match=r"must not face a network.*unset it"):
        finder.find_server(print, faces_network=True)
    with pytest.raises(InputError, match="must not face a network"):
        Broker(tmp_path, second_server, [], None, "localhost")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("prints", "message"), [("nats-server: v2.8.4", "too old"), ("hello", "is not nats-server")])
def test_a_wrong_setting_is_not_passed_over(tmp_path, monkeypatch, prints, message):
    monkeypatch.setenv("FEDCORE_NATS_SERVER", str(write_server(tmp_path / "server", prints)))
    with pytest.raises(InputError, match=message):
        finder.find_server(print)
