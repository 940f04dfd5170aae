"""Three nodes lose power just after a step's blobs were purged. Prints the message that was stored after the purge.

Run it in a mount namespace of its own: `python -m tests.chaos.purged_stream SERVER FOLDER [--protect]`.
"""

import asyncio
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from fedcore_services.doorkeeper.main import protect_replicated_store

from fedcore.bus.accounts import server_config
from fedcore.bus.jetstream import connect
from fedcore.core.aio import first_of
from fedcore.core.logs import log_nothing
from fedcore.local.deployment import Logins
from fedcore.local.processes import Program
from tests.chaos.cluster import NODES, reserved_port
from tests.chaos.rig import HUB, empty_rig
from tests.harness import eventually


def start_nodes(stack, rig, server, login):
    """Gives the first node's URL."""
    ports, routes = ({node: reserved_port(stack) for node in NODES} for _ in range(2))
    for node in NODES:
        others = [f"nats://127.0.0.1:{routes[other]}" for other in NODES if other != node]
        cluster = {"name": "purged", "listen": f"127.0.0.1:{routes[node]}", "routes": others}
        config = server_config(ports[node], login, {}, sync_always=True) | {"server_name": node, "cluster": cluster}
        (path := rig.folder / f"{node}.conf").write_text(json.dumps(config))
        rig.processes.start(Program(node, [server, "--config", path, "--store_dir", rig.disks[HUB].folder / node]))
    return f"nats://127.0.0.1:{ports[NODES[0]]}"


async def main(server, folder, *options):
    with ExitStack() as stack:
        rig, login = empty_rig(stack, Path(folder), NODES, store=""), Logins.fresh([]).hub
        stores = [rig.disks[HUB].folder / node / "jetstream" for node in NODES]
        for store in stores if "--protect" in options else ():
            protect_replicated_store(store)
        async with connect(login.model_copy(update={"url": start_nodes(stack, rig, server, login)})) as link:
            await link.api("STREAM.CREATE.BLOBS", {"name": "BLOBS", "subjects": ["blobs.>"], "num_replicas": 3})
            for _ in range(40):  # enough for each node to take a snapshot
                await link.put("blobs.old", os.urandom(500_000))
            await eventually(lambda: all(any(store.glob("*/_js_/S-*/snapshots/*")) for store in stores))
            await link.purge("BLOBS", "blobs.old")
            await eventually(lambda: not any(any(store.glob("*/streams/BLOBS/msgs/[12].blk")) for store in stores))
            await link.put("blobs.new", b"acknowledged")
            rig.cut_power(HUB)
            rig.start(HUB)

            async def read():
                print((await link.last("BLOBS", "blobs.new")).content.decode())

            async def notice_deadlock():
                logs = [rig.folder / "logs" / f"{node}.log" for node in NODES]
                await eventually(lambda: all("replaying snapshot" in log.read_text() for log in logs))
                print("every node waits for a leader")

            await first_of(read(), notice_deadlock())


if __name__ == "__main__":
    log_nothing()
    asyncio.run(main(*sys.argv[1:]))
