"""A hub and sites as the manual sets them up: `fedcore hub run`, and each site with the default policy."""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import yaml

from fedcore.bus.jetstream import connect
from fedcore.hub.client import HubClient
from fedcore.hub.config import HUB_SETTINGS, login_for
from fedcore.local.cores import thread_limits
from fedcore.local.processes import Program
from tests.chaos.rig import HUB, WORKERS, empty_rig
from tests.commands import COMMAND, fedcore, wait_until

LAST_BACKUP = "last-backup"  # made with its sites, before any run


@asynccontextmanager
async def standing_hub(folder):
    async with AsyncExitStack() as stack:
        rig = empty_rig(stack, folder, [HUB], "hub/work/broker")
        home = rig.disks[HUB].folder / HUB
        rig.processes.start(Program(HUB, [*COMMAND, "hub", "run", home], thread_limits(1)))
        await asyncio.to_thread(wait_until, lambda: "The hub is up" in (folder / "logs/hub.log").read_text())
        for site in WORKERS:
            await asyncio.to_thread(fedcore, "site", "add", site, "--hub", home, "--out", folder / site)
            settings = {"name": site, "datasets": {"data": str(rig.datasets[site])}, "state": str(rig.state_of(site))}
            (file := folder / site / "site.yaml").write_text(yaml.safe_dump(settings))
            rig.processes.start(Program(site, [*COMMAND, "site", "run", file], thread_limits(1)))
        await rig.stop(HUB)
        shutil.rmtree(home / "logs")
        (home / "logs").symlink_to(folder / "logs")  # so that no fault takes the evidence away
        rig.back_up(LAST_BACKUP)
        rig.disks[HUB].sync()
        rig.start(HUB)
        rig.control = HubClient(await stack.enter_async_context(connect(login_for(str(home / HUB_SETTINGS)))))
        await rig.until_ready()
        yield rig
