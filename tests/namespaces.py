"""Simulated machines: network namespaces, joined by veth pairs, with no route to anywhere else."""

import shutil
import subprocess
from contextlib import contextmanager
from itertools import count

import psutil

from tests.needs import lacking

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
SYSTEM = "/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    def __init__(self, network, command):
        self._network = network
        self.pid = (holder := network.keep(subprocess.Popen([*command, "sh", "-c", "echo up; read line"], **PIPES))).pid
        if not holder.stdout.readline():
            lacking("this machine allows no network namespace")
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run(
            [*self.enter, shutil.which("ip", path=SYSTEM), "-batch", "-"],
            input="\n".join(commands),
            text=True,
            check=True,
        )

    def start(self, *command, log, **options):
        with log.open("ab") as sink:
            return self._network.keep(
                psutil.Popen([*self.enter, *map(str, command)], stdout=sink, stderr=sink, **options)
            )


class Network:
    def __init__(self):
        self.processes, self._first, self._links = [], None, count(1)

    def keep(self, process):
        self.processes.append(process)
        return process

    def machine(self):
        """A new machine. All machines share one user namespace, in which they may create links."""
        owner = [*self._first.enter, "unshare"] if self._first else ["unshare", "--map-root-user"]
        machine = Machine(self, [*owner, "--net"])
        self._first = self._first or machine
        return machine

    def join(self, near, far, beyond=None):
        """Links two machines, and returns the far one's address. `beyond` is another of its addresses to route to."""
        n = next(self._links)
        near.ip(f"link add near{n} type veth peer name far{n} netns {far.pid}")
        far.ip(f"addr add 10.77.{n}.1/24 dev far{n}", f"link set far{n} up")
        routes = [f"route add {beyond} via 10.77.{n}.1"] if beyond else []
        near.ip(f"addr add 10.77.{n}.2/24 dev near{n}", f"link set near{n} up", *routes)
        return f"10.77.{n}.1"


@contextmanager
def network():
    if not (shutil.which("ip", path=SYSTEM) and shutil.which("nsenter")):
        lacking("ip or nsenter is not installed")
    made = Network()
    try:
        yield made
    finally:
        for process in reversed(made.processes):
            if process.poll() is None:
                process.kill()
            process.wait()
