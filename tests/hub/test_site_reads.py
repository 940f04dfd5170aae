"""The broker lets a site read only the runs that it takes part in."""

import asyncio
import shutil
from typing import ClassVar

import numpy as np
import pytest

from fedcore.bus import subjects
from fedcore.bus.codec import encode
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import ENDED, Notice, Proposal
from fedcore.bus.ownership import Grants
from fedcore.bus.register import Register
from fedcore.bus.site_side import SiteSide
from fedcore.core.errors import InputError
from fedcore.core.values import Array
from fedcore.hub.cleanup import end
from fedcore.hub.membership import Membership
from fedcore.local.deployment import BROKER
from fedcore.protocol.tasks import task
from tests import toys
from tests.harness import RUN, asynchronous, eventually, experiment_of
from tests.hub.guarded import guarded_hub, last_sequences, raw_answers
from tests.hub.test_doorkeeper import may_enter
from tests.toys import WIDE, Scale

OTHER = "def456"
MODEL = np.arange(WIDE, dtype=float)  # large enough to be broadcast


@task
class ScaleWithModel(Scale):
    weights: Array


@task
class ToyCensus(Scale):
    work: ClassVar[str] = "census"
    classes: list[str]


async def publish(hub, run, sites):
    """Stores a run's proposal, notice and model, and returns the direct gets that would read them."""
    await hub.propose(Proposal(run=run, name="secret", experiment="{}", upload=None))
    await hub.post(run, Notice(closed_through=1))
    (digest,) = (await hub.send_out(run, "train.1.fit", encode(MODEL), sites, is_census=False)).sizes
    return [
        subjects.direct_get("NOTICES", subjects.proposal(run)),
        subjects.direct_get("NOTICES", subjects.notice(run)),
        subjects.direct_get("BROADCAST", f"{subjects.broadcast(run)}.{digest}.0.train.1.fit"),
    ]


async def can_read(bed, site, gets):
    return [answer is not None for answer in await raw_answers((await bed.link_of(site)).connection.client, gets)]


async def in_force(link, run):
    sequence = (await link.last("SITES", subjects.participants(run))).sequence

    async def is_applied():
        return all(node.applied >= sequence for node in await Register(link).nodes())

    await eventually(is_applied)


@asynchronous
async def test_an_outside_site_can_neither_read_nor_change_a_run(each_server, tmp_path):
    async with guarded_hub(each_server, tmp_path, ["a", "outside"]) as bed:
        own, gets = await publish(bed.hub, OTHER, ["outside"]), await publish(bed.hub, RUN, ["a"])
        await in_force(bed.hub.js, RUN)
        assert await can_read(bed, "a", gets) == await can_read(bed, "outside", own) == [True] * 3

        guesses = [
            *(f"BROADCAST.{rest}" for rest in (">", "fc.cast.>", "fc.cast.*.*.*.train.1.fit", f"fc.cast.{RUN}.>")),
            *(f"NOTICES.{rest}" for rest in (">", "fc.notice.*", "fc.*.hub")),
            *(f"SITES.{rest}" for rest in (">", subjects.participants(RUN), "fc.sites.ended.*.*", "fc.sites.member.*")),
        ]
        attempts = [
            *gets,
            *(f"$JS.API.DIRECT.GET.{guess}" for guess in guesses),
            ("$JS.API.DIRECT.GET.BROADCAST", {"seq": 2}),
            ("$JS.API.STREAM.MSG.GET.BROADCAST", {"seq": 2}),
            (own[2], {"seq": 2}),
            (own[2], {"last_by_subj": f"{subjects.broadcast(RUN)}.>"}),
            ("$JS.API.STREAM.INFO.BROADCAST", {"subjects_filter": ">"}),
            "$JS.API.STREAM.PURGE.BROADCAST",
            (subjects.participants(RUN), {"run": RUN, "invited": ["outside"], "taking_part": ["outside"]}),
            subjects.request("secret"),
            subjects.own_gateway("steer"),
        ]
        client, before = (await bed.link_of("outside")).connection.client, await last_sequences(bed.hub.js)
        heard = await client.subscribe(f"{subjects.inbox('outside')}.>")
        for target in gets:  # an empty answer to an allowed request, aimed at a forbidden one
            await client.publish(subjects.direct_get("SITES", subjects.ended("outside", RUN)), b"", reply=target)
        assert await raw_answers(client, attempts) == [None] * len(attempts)
        assert not any([(await heard.next_msg()).data for _ in range(heard.pending_msgs)])
        assert await last_sequences(bed.hub.js) == before


@asynchronous
async def test_a_site_that_refuses_gets_no_model_and_a_late_joiner_does(each_server, tmp_path):
    async with guarded_hub(each_server, tmp_path, ["a", "b", "d", "e"], started=["a", "b", "d", "e"]) as bed:
        toys.ailing["d"] = ValueError("refused")
        fed = bed.coordinator(quorum=2)
        classes = [f"class number {number}" for number in range(1000)]
        assert sorted(await fed.among("abd").collect("census", ToyCensus(classes=classes))) == ["a", "b"]
        assert (await fed.among("a").sum("first", ScaleWithModel(weights=MODEL))).values[0] == 1

        # A site that was counted needs no new grant when it is first sampled.
        grants = await bed.hub.js.last("SITES", subjects.participants(RUN))
        assert (await fed.among("b").sum("second", ScaleWithModel(weights=MODEL + 1))).values[0] == 10
        assert await bed.hub.js.last("SITES", subjects.participants(RUN)) == grants

        gets = await publish(bed.hub, RUN, ["a"])
        refused, late = await asyncio.gather(can_read(bed, "d", gets), can_read(bed, "e", gets))
        assert (refused, late) == ([True, True, False], [False] * 3)
        assert (await fed.among("abe").sum("third", ScaleWithModel(weights=MODEL + 2))).values[0] == 10.75


@asynchronous
async def test_a_census_too_large_for_the_sites_queues_opens_the_run_to_none(nats_server, tmp_path):
    async with guarded_hub(nats_server, tmp_path, ["a", "d"], started=["a", "d"]) as bed:
        census = ToyCensus(classes=[f"{number:060}" for number in range(10_000)])
        with pytest.raises(InputError, match="take more than 512 KiB"):
            await bed.coordinator(quorum=1).among("ad").collect("census", census)
        assert await can_read(bed, "d", await publish(bed.hub, RUN, ["a"])) == [False] * 3


@asynchronous
async def test_a_site_learns_that_a_run_has_ended_after_its_grant_has_gone(each_server, tmp_path):
    async with guarded_hub(each_server, tmp_path, ["a", "b"]) as bed:
        gets = await publish(bed.hub, RUN, ["a"])
        await end(bed.hub, RUN, None)
        await publish(bed.hub, OTHER, ["b"])
        await in_force(bed.hub.js, OTHER)
        assert await can_read(bed, "a", gets) == [False] * 3
        assert RUN not in (tmp_path / "work/nats.conf").read_text()
        a, b = [SiteSide(await bed.link_of(site), site) for site in "ab"]
        assert [(await site.notice(RUN)).closed_through for site in (a, b)] == [ENDED, 0]
        assert [(await site.notice(OTHER)).closed_through for site in (a, b)] == [0, 1]


@asynchronous
async def test_logins_and_requests_outlast_the_reloads_that_runs_cause(each_server, tmp_path):
    async with guarded_hub(each_server, tmp_path, ["a"]) as bed:

        async def start_runs():
            for number in range(5):
                await Grants(bed.hub.js).extend(run := f"{number:x}", ["a"])
                await in_force(bed.hub.js, run)

        async def log_in():
            while not runs.done():
                async with connect(bed.deployment.logins.sites["a"], "a", retry_forever=False) as link:
                    versions.append(await SiteSide(link, "a").hub_version())

        runs, versions = asyncio.create_task(start_runs()), []
        await asyncio.gather(runs, *(log_in() for _ in range(4)))
        assert versions
        assert all("protocol" in version for version in versions)


@asynchronous
async def test_the_doorkeeper_follows_a_broker_that_comes_back_with_an_older_store(nats_server, tmp_path):
    async def add(name):
        login, earlier = await members.credentials_for(name)
        await members.until_in_force(await members.admit(name, login, earlier))
        return login

    async def restart(meanwhile):
        bed.processes.kill(BROKER)
        meanwhile()
        bed.processes.start(bed.processes.programs[BROKER])
        await eventually(lambda: Register(bed.hub.js).nodes())

    store, backup = tmp_path / "work/broker", tmp_path / "backup"
    async with guarded_hub(nats_server, tmp_path) as bed:
        members = Membership(bed.hub.js)
        early, alice = await add("early"), await bed.add_submitter("alice")
        await restart(lambda: shutil.copytree(store, backup))
        lost = [await add("lost"), await add("also lost")]
        await restart(lambda: (shutil.rmtree(store), backup.rename(store)))
        later = await add("later")  # at a sequence that the doorkeeper had already passed
        assert [await may_enter(login) for login in (early, later, *lost)] == [True, True, False, False]
        assert await alice.submit(experiment_of())  # the gateway is back too
