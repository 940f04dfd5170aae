"""A hub of real processes: three NATS nodes, two coordinators and three workers, with a proxy on every link."""

import asyncio
import json
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import permutations

from fedcore.bus.accounts import server_config
from fedcore.bus.link import connect
from fedcore.bus.streams import Storage
from fedcore.federation.host import SiteSettings
from fedcore.federation.policy import OWNERS
from fedcore.federation.settings import CoordinatorSettings, HostedSite, WorkerSettings
from fedcore.files import write_private
from fedcore.hub.control import Control
from fedcore.local.deployment import Logins, service
from fedcore.local.processes import Processes, Program
from tests.links import Proxy
from tests.needs import REPOSITORY

NODES = ["node-1", "node-2", "node-3"]
COORDINATORS = ["coordinator-1", "coordinator-2"]
WORKERS = ["worker-a", "worker-b", "worker-c"]
START_UP = 150  # seconds
# As nats-server 2.10.27 starts, Raft's send loop can read the system account before it is set. That node then never
# votes or joins. With one thread, the loop starts later.
ONE_THREAD = {"GOMAXPROCS": "1"}


@dataclass
class Cluster:
    folder: object
    processes: Processes
    control: Control = None
    links: dict = field(default_factory=dict)  # each program's proxies


def reserved_port(stack):
    """Bound but not listening: a node can take it, and no proxy is given it before then or while the node is down."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@asynccontextmanager
async def cluster(server, folder, datasets, break_cas=False):
    """`datasets` is each worker's."""
    logins, client_ports, route_ports = Logins.fresh(WORKERS), {}, {}
    async with AsyncExitStack() as stack:
        hub = Cluster(folder, stack.enter_context(Processes(folder / "logs")))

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
            config = server_config(client_ports[node], logins.hub, logins.sites, sync_always=True)
            config["server_name"] = node
            config["cluster"] = {
                "name": "chaos",
                "listen": f"127.0.0.1:{route_ports[node]}",
                "advertise": f"127.0.0.1:{nowhere}",
                "no_advertise": True,
                "routes": [f"nats://127.0.0.1:{port}" for (near, _), port in routes.items() if near == node],
            }
            write_private(path := folder / f"{node}.conf", json.dumps(config))
            hub.processes.start(Program(node, [server, "--config", path, "--store_dir", folder / node], ONE_THREAD))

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
                datasets={"data": datasets[name]},
                state=folder / name,
                cache=folder / "cache" / name,
                policy=OWNERS,
            )
            hosted = HostedSite(login=await through_proxies(logins.sites[name], name), site=site)
            hub.processes.start(service(folder, name, WorkerSettings(sites=[hosted]), 1))

        direct = ",".join(f"nats://127.0.0.1:{port}" for port in client_ports.values())
        hub.control = Control(await stack.enter_async_context(connect(logins.hub.model_copy(update={"url": direct}))))
        await until_ready(hub)
        yield hub


async def until_ready(hub):
    try:
        await asyncio.wait_for(hub.control.runs.request("none"), START_UP)
    except TimeoutError:
        logs = {name: (hub.folder / "logs" / f"{name}.log").read_text() for name in NODES + COORDINATORS}
        ends = "".join(f"\n{name}:\n{log[-1500:]}" for name, log in logs.items())
        raise AssertionError(f"The hub took no requests within {START_UP} s.{ends}") from None
