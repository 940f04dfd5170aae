"""Faults of processes and links. Each strikes one program, lasts some seconds, and heals.

Some outlast the lease and the tasks' ack limit.
"""

import asyncio
import signal

from fedcore.bus.lease import TERM
from tests.chaos.cluster import COORDINATORS, NODES
from tests.chaos.rig import WORKERS


async def kill(hub, victim, seconds):
    hub.processes.kill(victim)
    try:
        await asyncio.sleep(seconds)
    finally:
        hub.processes.start(hub.processes.programs[victim])


async def freeze(hub, victim, seconds):
    process = hub.processes.running[victim]
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


async def _on_links(hub, victim, seconds, harm):
    for link in hub.links[victim]:
        harm(link)
    try:
        await asyncio.sleep(seconds)
    finally:
        for link in hub.links[victim]:
            link.heal()


async def cut(hub, victim, seconds):
    await _on_links(hub, victim, seconds, lambda link: link.cut())


async def silence(hub, victim, seconds):
    await _on_links(hub, victim, seconds, lambda link: link.flowing.clear())


async def delay(hub, victim, seconds):
    await _on_links(hub, victim, seconds, lambda link: setattr(link, "delay", 0.3))


async def stall_commit(hub, victim, seconds):
    """Holds a coordinator's next write to the journal on the link, until another coordinator has taken over."""
    await _on_links(hub, victim, TERM + 3 + seconds / 2, lambda link: setattr(link, "stall_at", b"PUB fc.journal."))


ON_ANY = [kill, kill, freeze, freeze, cut, silence, delay]
PROCESS_FAULTS = [
    *((fault, COORDINATORS) for fault in [*ON_ANY, stall_commit]),
    *((fault, WORKERS) for fault in ON_ANY),
    *((fault, NODES) for fault in ON_ANY),
]
