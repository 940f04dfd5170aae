"""What the faults act on: a hub and three sites as real processes, each party with a disk of its own."""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from fedcore.hub.client import HubClient
from fedcore.local.processes import Processes
from tests.chaos.disks import mounted_disk
from tests.pictures import write_classes

HUB = "hub"  # as a victim, the whole of it
WORKERS = ["worker-a", "worker-b", "worker-c"]
START_UP = 150  # seconds


@dataclass
class Rig:
    folder: object
    processes: Processes
    disks: dict  # by party
    datasets: dict  # by site
    hub_programs: list
    store: str  # the broker's files, below the hub's disk
    control: HubClient = None
    links: dict = field(default_factory=dict)  # each program's proxies
    set_aside: dict = field(default_factory=dict)  # what each file held before a fault damaged or changed it

    def programs_of(self, victim):
        return self.hub_programs if victim == HUB else [victim]

    def state_of(self, site):
        return self.disks[site].folder / "state"

    def start(self, victim):
        for name in self.programs_of(victim):
            self.processes.start(self.processes.programs[name])

    def kill(self, victim):
        self._end(victim, self._frozen(victim))

    def cut_power(self, victim):
        frozen = self._frozen(victim)
        self.disks[victim].cut_power(lambda: self._end(victim, frozen))

    async def stop(self, victim):
        """Stops the hub or a site as its administrator would, with SIGTERM."""
        running = [self.processes.running.pop(name) for name in self.programs_of(victim)]
        for process in running:
            process.terminate()
        await asyncio.gather(*(asyncio.to_thread(process.wait, 60) for process in running))

    def back_up(self, name):
        shutil.rmtree(backup := self.folder / name, ignore_errors=True)
        shutil.copytree(self.disks[HUB].folder / HUB, backup, symlinks=True)

    def restore(self, name):
        shutil.rmtree(self.disks[HUB].folder / HUB)
        shutil.copytree(self.folder / name, self.disks[HUB].folder / HUB, symlinks=True)
        self.disks[HUB].sync()

    def wipe(self, site):
        shutil.rmtree(self.state_of(site), ignore_errors=True)
        self.disks[site].sync()

    async def until_ready(self):
        try:
            await asyncio.wait_for(self.control.runs.request("none"), START_UP)
        except TimeoutError:
            ends = "".join(f"\n{log.name}:\n{log.read_text()[-1500:]}" for log in self.folder.glob("logs/*.log"))
            raise AssertionError(f"The hub took no requests within {START_UP} s.{ends}") from None

    def _frozen(self, victim):
        return [one for name in self.programs_of(victim) for one in freeze_tree(self.processes.running[name].pid)]

    def _end(self, victim, frozen):
        kill_all(frozen)
        for name in self.programs_of(victim):
            self.processes.kill(name)


def freeze_tree(pid):
    """Suspends a process and its descendants, and returns them. Parents go first, so that none starts a new child."""
    try:
        (process := psutil.Process(pid)).suspend()
        return [process, *(one for child in process.children() for one in freeze_tree(child.pid))]
    except psutil.NoSuchProcess:
        return []


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                pass


def write_datasets(folder):
    return {name: write_classes(folder / name, {"cat": 30, "dog": 30}, seed=n) for n, name in enumerate(WORKERS)}


def empty_rig(stack, folder, hub_programs, store):
    disks = {party: stack.enter_context(mounted_disk(folder / "disks" / party)) for party in [HUB, *WORKERS]}
    processes = stack.enter_context(Processes(folder / "logs"))
    return Rig(folder, processes, disks, write_datasets(folder / "data"), hub_programs, store)
