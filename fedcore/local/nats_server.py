"""Finds a nats-server that is fit for its use, or downloads one without root.

A broker that faces a network must be a version that the NATS project supports, as older ones can be attacked before
login. On loopback it is enough that the server syncs each write. One that cannot is the last resort, with a warning.
"""

import hashlib
import io
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

from fedcore.bus.connection import check_version
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.files import cache_folder, file_digest, replacing

Version = tuple[int, ...]
Source = Callable[[], bytes]

MIN_SUPPORTED = (2, 14)
MIN_SYNCING = (2, 10)  # the first with sync_interval
MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
TIMEOUT = 15  # seconds of silence, after which a download is given up

RELEASE = "v2.15.1"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
# From the NATS project's Dockerfile of the official image, which has none for macOS.
RELEASE_SHA256 = {
    "linux-amd64": "bf5edc7b1ce98e885c368cb43a886eb148dc5d0551d99f3cf6141fb5e1954c70",
    "linux-arm64": "e2fbab4cad7d3c76e3052eb959570393c9d73ba756b70bf8e9eea61e9ae6d49c",
}
# Debian unstable's build, which runs on Debian 12 and later.
PACKAGE = "pool/main/n/nats-server/nats-server_2.15.1-1_{machine}.deb"
PACKAGE_SHA256 = {
    "amd64": "31ef4ceaa84e8248d449e508472e3770c17c3695cb5cb0ee96e03912724ea884",
    "arm64": "68923b614b6b5594bbd63ffdce7258c2155ec448fb4cb7efd099bf9273eca128",
}
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def find_server(say: Callable[[str], None], faces_network: bool = False) -> Path:
    """Returns the server that FEDCORE_NATS_SERVER names, else the newest on this machine, else a download."""
    server = _chosen(faces_network) or _installed(faces_network) or _downloaded(say, faces_network)
    if not can_sync(server):
        say(
            f"Warning: {_described(server)} syncs to disk only every two minutes, so a power cut can lose rounds that "
            f"were reported as done. {_advice()}"
        )
    return server


def server_version(program: Path) -> Version:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FedcoreError(f"{program} does not run ({getattr(error, 'strerror', error)}).") from None
    if not (found := re.search(r"nats-server\D*(\d+\.\d+\.\d+)", answer)):
        raise FedcoreError(f"{program} is not nats-server.")
    check_version(found[1])
    return tuple(map(int, found[1].split(".")))


def can_sync(program: Path) -> bool:
    return server_version(program) >= MIN_SYNCING


def check_supported(program: Path) -> None:
    """Refuses a server that must not face a network."""
    if server_version(program) < MIN_SUPPORTED:
        raise InputError(
            f"{_described(program)} gets no security fixes, so it must not face a network. "
            f"A hub with an address needs {_dotted(MIN_SUPPORTED)} or later."
        )


def _chosen(faces_network: bool) -> Path | None:
    if not (chosen := os.environ.get("FEDCORE_NATS_SERVER")):
        return None
    try:
        (check_supported if faces_network else server_version)(server := Path(chosen).absolute())
    except FedcoreError as error:
        raise InputError(f"FEDCORE_NATS_SERVER: {error} Correct it, or unset it to have one fetched.") from None
    return server


def _installed(faces_network: bool) -> Path | None:
    return _newest(_places(), MIN_SUPPORTED) or (None if faces_network else _for_loopback(MIN_SYNCING))


def _downloaded(say: Callable[[str], None], faces_network: bool) -> Path:
    cached, needed = _cached(), f"nats-server {_dotted(MIN_SUPPORTED)} or later"
    say(f"There is no {needed} here. Fetching one into {cached.parent}.")
    failures = _download(cached, [from_debian, from_release, from_debian_unstable], MIN_SUPPORTED)
    if not failures:
        return cached
    if not faces_network:
        if not _for_loopback():
            failures += _download(_cached("-loopback"), [from_distribution, from_unpinned_release], ())
        if fallback := _for_loopback():
            return fallback
    why = ", and a hub with an address needs it: older ones get no security fixes" if faces_network else ""
    raise FedcoreError("\n".join([f"Could not fetch {needed}{why}.", *failures, _advice()]))


def _download(target: Path, sources: Iterable[Source], oldest: Version) -> list[str]:
    """Stores the program from the first source that works. If none does, returns what was wrong with each."""
    failures = []
    for source in sources:
        try:
            with replacing(target) as draft:
                draft.write_bytes(source())
                draft.chmod(0o755)
                if (version := server_version(draft)) < oldest:
                    raise FedcoreError(f"it has only {_dotted(version)}")
            return []
        except (OSError, HTTPException, subprocess.SubprocessError, tarfile.TarError, FedcoreError) as error:
            failures.append(f"  {source.__name__.replace('_', ' ')}: {error}")
    return failures


def from_debian() -> bytes:
    """Fetches the pinned package from this machine's Debian mirror. It is there until Debian has a newer one."""
    if not (pinned := PACKAGE_SHA256.get(_machine())):
        raise FedcoreError(f"no checksum is pinned for {_machine()}")
    url = f"{_debian_mirror()}/{PACKAGE.format(machine=_machine())}"
    with _private_apt() as (folder, options):
        _run(folder, "/usr/lib/apt/apt-helper", *options, "download-file", url, package := folder / "nats-server.deb")
        if file_digest(package) != pinned:
            raise FedcoreError("the package does not match its pinned checksum")
        return _in_package(package)


def from_release() -> bytes:
    """Fetches the NATS project's own pinned release, which stays available when there are newer ones."""
    if not (pinned := RELEASE_SHA256.get(_platform())):
        raise FedcoreError(f"no checksum is pinned for {_platform()}")
    if hashlib.sha256(archive := _release_file(_archive_name())).hexdigest() != pinned:
        raise FedcoreError(f"{_archive_name()} does not match its pinned checksum")
    return _in_archive(archive)


def from_debian_unstable() -> bytes:
    """Fetches the pinned package's successor, for a machine that reaches only its mirror. apt checks the signature."""
    with _private_apt() as (folder, options):
        (folder / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_debian_mirror()} sid main\n")
        only = ["-o", f"Dir::Etc::SourceList={folder}/sources.list", "-o", "Dir::Etc::SourceParts=-"]
        return _from_apt(folder, [*options, *only])


def from_distribution() -> bytes:
    """Fetches this system's own package, of whatever version."""
    with _private_apt() as (folder, options):
        return _from_apt(folder, options)


def from_unpinned_release() -> bytes:
    """Fetches the release for a platform without a pinned checksum, and checks it against the published one."""
    if _platform() in RELEASE_SHA256:
        raise FedcoreError("only the pinned one is taken on this platform")
    archive = _release_file(_archive_name())
    listed = [line.split() for line in _release_file("SHA256SUMS").decode(errors="replace").splitlines()]
    if [hashlib.sha256(archive).hexdigest(), _archive_name()] not in listed:
        raise FedcoreError(f"{_archive_name()} does not match its published checksum")
    return _in_archive(archive)


@contextmanager
def _private_apt() -> Iterator[tuple[Path, list[str]]]:
    """Yields a folder, and the options that keep apt's lists in it, so that apt needs no root and changes nothing."""
    with tempfile.TemporaryDirectory() as name:
        for needed in ("lists/partial", "cache/archives/partial"):
            Path(name, needed).mkdir(parents=True)
        settings = [f"Dir::State::Lists={name}/lists", f"Dir::Cache={name}/cache", "Acquire::Languages=none"]
        settings += [f"Acquire::http::Timeout={TIMEOUT}", "Acquire::Retries=0"]
        yield Path(name), [word for setting in settings for word in ("-o", setting)]


def _debian_mirror() -> str:
    """Finds the mirror in apt's sources, which a fresh machine has before it has any package lists."""
    listed = _run(Path("/"), "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for mirror in listed.split():
        if mirror.rstrip("/").endswith("/debian") or re.match(r"mirror\+file:.*/debian\.list", mirror):
            return mirror.rstrip("/")
    raise FedcoreError("apt has no Debian mirror")


def _from_apt(folder: Path, options: list[str]) -> bytes:
    with suppress(FedcoreError):  # one broken source among several does not matter
        _run(folder, "apt-get", "-q", *options, "update")
    _run(folder, "apt-get", "-q", *options, "download", "nats-server")
    return _in_package(*folder.glob("*.deb"))


def _run(folder: Path, *command: str | Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("E: ")]
        raise FedcoreError(errors[0].removeprefix("E: ") if errors else done.stderr.strip().rpartition("\n")[2])
    return done.stdout


def _in_package(package: Path) -> bytes:
    _run(package.parent, "dpkg-deb", "-x", package, "unpacked")
    for program in package.parent.glob("unpacked/usr/*bin/nats-server"):
        return program.read_bytes()
    raise FedcoreError("the package holds no nats-server")


def _release_file(name: str) -> bytes:
    with urllib.request.urlopen(f"{RELEASES}/{RELEASE}/{name}", timeout=TIMEOUT) as response:
        return response.read()


def _in_archive(archive: bytes) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(archive)) as unpacked:
        for member in unpacked:
            if Path(member.name).name == "nats-server" and (program := unpacked.extractfile(member)):
                return program.read()
    raise FedcoreError("the release holds no nats-server")


def _places() -> list[Path]:
    """Lists where a server may be installed. Debian's is in /usr/sbin, which is not on a user's PATH."""
    found = [shutil.which("nats-server"), "/usr/sbin/nats-server", _cached()]
    return [Path(place).absolute() for place in found if place]


def _for_loopback(oldest: Version = ()) -> Path | None:
    return _newest([*_places(), _cached("-loopback")], oldest)


def _newest(places: Iterable[Path], oldest: Version) -> Path | None:
    versions = {}
    for place in places:
        with suppress(FedcoreError):
            versions[place] = server_version(place)
    return max((place for place in versions if versions[place] >= oldest), key=versions.__getitem__, default=None)


def _cached(suffix: str = "") -> Path:
    return cache_folder() / "bin" / f"nats-server{suffix}"


def _advice() -> str:
    if platform.system() == "Darwin":
        return "Install a current one with: brew install nats-server"
    checksum = f" (SHA-256 {pinned})" if (pinned := RELEASE_SHA256.get(_platform())) else ""
    return (
        f"On any machine, download {RELEASES}/{RELEASE}/{_archive_name()}{checksum}. "
        "Unpack it here, and set FEDCORE_NATS_SERVER to the nats-server in it."
    )


def _archive_name() -> str:
    return f"nats-server-{RELEASE}-{_platform()}.tar.gz"


def _platform() -> str:
    return f"{platform.system().lower()}-{_machine()}"


def _machine() -> str:
    return MACHINES.get(machine := platform.machine().lower(), machine)


def _described(program: Path) -> str:
    return f"nats-server {_dotted(server_version(program))} ({program})"


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
