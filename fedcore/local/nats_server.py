"""Finds nats-server, or obtains it without root: from the distribution, else from the NATS project's release."""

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
from collections.abc import Callable
from pathlib import Path

from fedcore.bus.connection import check_version
from fedcore.errors import FedcoreError, InputError
from fedcore.files import cache_folder, replacing

RELEASE = "v2.10.27"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}


def find_server(say: Callable[[str], None]) -> Path:
    if chosen := os.environ.get("FEDCORE_NATS_SERVER"):
        try:
            server_version(Path(chosen).absolute())
        except FedcoreError as error:
            raise InputError(f"FEDCORE_NATS_SERVER: {error} Correct it or unset it.") from None
        return Path(chosen).absolute()

    cached = cache_folder() / "bin" / "nats-server"
    # Debian installs it in /usr/sbin, which is not on a user's PATH.
    for found in (shutil.which("nats-server"), "/usr/sbin/nats-server", cached):
        if found and _is_usable(Path(found)):
            return Path(found).absolute()

    say(f"There is no nats-server 2.9 or later here. Fetching one into {cached.parent}.")
    reasons = []
    for source in (from_apt, from_release):
        try:
            with replacing(cached) as draft:
                draft.write_bytes(source())
                draft.chmod(0o755)
                server_version(draft)
            return cached
        except (OSError, subprocess.SubprocessError, tarfile.TarError, FedcoreError) as error:
            reasons.append(f"  {source.__name__.replace('_', ' ')}: {error}")
    line = "brew install nats-server" if platform.system() == "Darwin" else "sudo apt-get install nats-server"
    raise FedcoreError("\n".join(["Could not fetch nats-server.", *reasons, f"Install it with: {line}"]))


def server_version(program: Path) -> tuple[int, ...]:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FedcoreError(f"{program} does not run ({getattr(error, 'strerror', error)}).") from None
    if not (found := re.search(r"nats-server\D*(\d+\.\d+\.\d+)", answer)):
        raise FedcoreError(f"{program} is not nats-server.")
    check_version(found[1])
    return tuple(map(int, found[1].split(".")))


def from_apt() -> bytes:
    """With package lists of its own, so that it needs no root and changes nothing."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for needed in ("lists/partial", "cache/archives/partial"):
            (folder / needed).mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}/cache"]

        def run(*command: str | Path, check: bool = True) -> None:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, check=False)
            if check and done.returncode:
                raise FedcoreError(done.stderr.strip().rpartition("\n")[2])

        run(*apt, "update", check=False)  # one broken source among several does not matter
        run(*apt, "download", "nats-server")
        run("dpkg", "-x", *folder.glob("*.deb"), "unpacked")
        for program in folder.glob("unpacked/usr/*bin/nats-server"):
            return program.read_bytes()
    raise FedcoreError("the package holds no nats-server")


def from_release() -> bytes:
    machine = platform.machine().lower()
    name = f"nats-server-{RELEASE}-{platform.system().lower()}-{MACHINES.get(machine, machine)}"

    def fetch(file: str) -> bytes:
        with urllib.request.urlopen(f"{RELEASES}/{RELEASE}/{file}", timeout=60) as response:
            return response.read()

    archive = fetch(f"{name}.tar.gz")
    listed = [line.split() for line in fetch("SHA256SUMS").decode(errors="replace").splitlines()]
    if [hashlib.sha256(archive).hexdigest(), f"{name}.tar.gz"] not in listed:
        raise FedcoreError(f"{name}.tar.gz does not match its published checksum")
    with tarfile.open(fileobj=io.BytesIO(archive)) as unpacked:
        for member in unpacked:
            if Path(member.name).name == "nats-server" and (program := unpacked.extractfile(member)):
                return program.read()
    raise FedcoreError("the release holds no nats-server")


def _is_usable(program: Path) -> bool:
    try:
        return bool(server_version(program))
    except FedcoreError:
        return False
