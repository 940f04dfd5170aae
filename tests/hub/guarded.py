"""A real nats-server whose doorkeeper runs in the test's own process, so that the broker keeps runs apart."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import connect
from fedcore.bus.register import Register
from fedcore.bus.signing import Submitter
from fedcore.bus.streams import Storage
from fedcore.core.aio import alongside
from fedcore.hub.client import SubmitterClient
from fedcore.hub.membership import Membership
from fedcore.local.broker import Broker
from fedcore.local.deployment import Deployment
from fedcore.local.processes import Processes
from tests.harness import Testbed, eventually


class GuardedBed(Testbed):
    async def add_submitter(self, name, **limits):
        members, submitter = Membership(self.hub.js, "submitter"), Submitter(name=name)
        login, earlier = await members.credentials_for(name)
        await members.until_in_force(await members.admit(name, login, earlier, key=submitter.key, **limits))
        control = SubmitterClient(await self._stack.enter_async_context(connect(login, retry_forever=False)), submitter)
        control.submitter, control.call = submitter, control.hub.js.call
        return control


@asynccontextmanager
async def guarded_hub(server, folder, sites=(), started=(), store=None, **storage):
    broker = Broker(folder, server, list(sites), None, None)
    if store:
        broker._config.settings["jetstream"]["max_file_store"] = store
    async with AsyncExitStack() as stack:
        processes = stack.enter_context(Processes(folder / "logs"))
        processes.start(broker.program())
        hub = HubSide(await stack.enter_async_context(connect(broker.logins.hub)))
        deployment = Deployment(broker.work, broker.logins)
        bed = GuardedBed(folder, dict.fromkeys(sites), deployment, processes, hub, stack, Storage(**storage))
        await bed.streams.prepare()
        await hub.greet()
        keeper = broker.doorkeeper(processes)
        await stack.enter_async_context(alongside(keeper.serve(), bed.presence.serve()))
        await eventually(Register(hub.js).nodes)
        for site in sites:
            await bed.streams.admit(site)
        for site in started:
            await bed.start(site)
        try:
            yield bed
        finally:
            for site in list(bed.workers):
                await bed.stop(site)


async def raw_answers(client, requests):
    """The content of each answer to a raw request, or None where there is none."""

    async def ask(subject, body=b""):
        try:
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            return (await client.request(subject, content, timeout=1.5)).data or None
        except TimeoutError:
            return None

    return await asyncio.gather(*(ask(*one) if isinstance(one, tuple) else ask(one) for one in requests))


async def last_sequences(link):
    """Each stream's count and last sequence, which any write or purge would move."""
    return {name: (state["messages"], state["last_seq"]) for name, state in (await link.streams()).items()}
