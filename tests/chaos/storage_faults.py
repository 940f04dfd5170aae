"""Faults of what is stored: power cuts, old backups, wiped sites, changed data and damaged files.

A fault may return a few words on what it hit, for the record.
"""

import asyncio
import random

from tests.chaos.disks import damage_a_file
from tests.chaos.rig import HUB, WORKERS


async def cut_power(rig, victim, seconds):
    rig.cut_power(victim)
    await asyncio.sleep(seconds / 4)
    rig.start(victim)


async def restore_backup(rig, victim, seconds):
    """The hub is stopped and copied as the manual says, goes on for a while, and is then put back."""
    await rig.stop(HUB)
    rig.back_up("backup")
    rig.start(HUB)
    await rig.until_ready()
    await asyncio.sleep(3 + seconds)
    rig.kill(HUB)
    rig.restore("backup")
    rig.start(HUB)


async def wipe(rig, victim, seconds):
    rig.kill(victim)
    rig.wipe(victim)
    rig.start(victim)


async def wipe_and_change_data(rig, victim, seconds):
    """It lasts until the run has stopped for it and the image has been put back, or until the run has ended."""
    rig.kill(victim)
    rig.wipe(victim)
    image = random.Random(seconds).choice(sorted(rig.datasets[victim].rglob("*.png")))
    rig.set_aside[image] = image.read_bytes()
    image.unlink()
    rig.start(victim)
    while image in rig.set_aside:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def damage(rig, victim, seconds):
    rig.kill(victim)
    folder = rig.disks[HUB].folder / rig.store if victim == HUB else rig.state_of(victim)
    damaged = damage_a_file(folder, random.Random(seconds))
    rig.disks[victim].sync()
    rig.start(victim)
    if damaged:
        path, rig.set_aside[path], how = damaged
        return f"{how} {path.relative_to(folder)}"
    return None


AT_SITES = [(fault, WORKERS) for fault in (cut_power, cut_power, wipe, damage, damage, wipe_and_change_data)]
AT_ANY_HUB = [(fault, [HUB]) for fault in (cut_power, cut_power, restore_backup, restore_backup)]
AT_A_SINGLE_NODE = [(damage, [HUB])] * 2
