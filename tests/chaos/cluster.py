"""A hub of real processes: three NATS nodes, two coordinators and three workers, with a proxy on every link."""

import json
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from itertools import permutations

from fedcore.bus.accounts import server_config
from fedcore.bus.jetstream import connect
from fedcore.bus.streams import Storage
from fedcore.core.files import make_synchronous, write_private
from fedcore.hub.client import HubClient
from fedcore.hub.config import CoordinatorSettings
from fedcore.local.deployment import Logins, service
from fedcore.local.nats_server import can_sync
from fedcore.local.processes import Program
from fedcore.site.config import HostedSite, SiteSettings, WorkerSettings
from fedcore.site.policy import SIMULATION_POLICY
from tests.chaos.rig import HUB, WORKERS, empty_rig
from tests.links import Proxy
from tests.needs import REPOSITORY

NODES = ["node-1", "node-2", "node-3"]
COORDINATORS = ["coordinator-1", "coordinator-2"]


def reserved_port(stack):
    """Reserves a port by binding it without listening. A node can take it, and no proxy gets it while that is down."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@asynccontextmanager
async def cluster(server, folder, break_cas=False):
    logins, client_ports, route_ports = Logins.fresh(WORKERS), {}, {}
    async with AsyncExitStack() as stack:
        hub = empty_rig(stack, folder, [*COORDINATORS, *NODES], store="hub")
        if can_sync(server):
            make_synchronous(hub.disks[HUB].folder)  # as each node's doorkeeper does in the chart

        async def proxy(target, *ends):
            made = await stack.enter_async_context(Proxy(target))
            for end in ends:
                hub.links.setdefault(end, []).append(made)
            return made.port

        async def through_proxies(login, program):
            ports = [await proxy(port, program) for port in client_ports.values()]
            return login.model_copy(update={"url": ",".join(f"nats://127.0.0.1:{port}" for port in ports)})

        # Nodes tell each other their addresses. Giving out one where nobody listens keeps every route on its proxy.
        nowhere = reserved_port(stack)
        for node in NODES:
            client_ports[node], route_ports[node] = reserved_port(stack), reserved_port(stack)
        routes = {(near, far): await proxy(route_ports[far], near, far) for near, far in permutations(NODES, 2)}
        for node in NODES:
            config = server_config(client_ports[node], logins.hub, logins.sites, sync_always=can_sync(server))
            config["server_name"] = node
            config["cluster"] = {
                "name": "chaos",
                "listen": f"127.0.0.1:{route_ports[node]}",
                "advertise": f"127.0.0.1:{nowhere}",
                "no_advertise": True,
                "routes": [f"nats://127.0.0.1:{port}" for (near, _), port in routes.items() if near == node],
            }
            write_private(path := folder / f"{node}.conf", json.dumps(config))
            store = hub.disks[HUB].folder / hub.store / node
            hub.processes.start(Program(node, [server, "--config", path, "--store_dir", store]))

        for name in COORDINATORS:
            login = await through_proxies(logins.hub, name)
            program = service(folder, name, CoordinatorSettings(login=login, name=name, storage=Storage(replicas=3)), 1)
            if break_cas:
                command = [sys.executable, REPOSITORY / "tests/chaos/without_cas.py", program.command[-1]]
                program = replace(program, command=command)
            hub.processes.start(program)
        for name in WORKERS:
            site = SiteSettings(
                name=name,
                datasets={"data": hub.datasets[name]},
                state=hub.state_of(name),
                cache=hub.state_of(name) / "cache.d",
                policy=SIMULATION_POLICY,
            )
            hosted = HostedSite(login=await through_proxies(logins.sites[name], name), site=site)
            hub.processes.start(service(folder, name, WorkerSettings(sites=[hosted]), 1))

        direct = ",".join(f"nats://127.0.0.1:{port}" for port in client_ports.values())
        hub.control = HubClient(await stack.enter_async_context(connect(logins.hub.model_copy(update={"url": direct}))))
        await hub.until_ready()
        yield hub
