"""A submitter's login reaches only their own runs and those shared with them, whatever their client sends."""

import asyncio

import numpy as np
import pytest

from fedcore.bus import subjects
from fedcore.bus.blobs import CHUNK, BlobRef
from fedcore.bus.codec import decode, encode, pack, unpack
from fedcore.bus.gateway import Answer, Envelope, OpenDraft, PutChunk, Read, Share, Steer, Submit
from fedcore.bus.journal import Entry, Participation
from fedcore.bus.messages import Released, RunStatus
from fedcore.bus.runs import Runs
from fedcore.bus.signing import Submitter
from fedcore.bus.streams import Storage
from fedcore.core.errors import FedcoreError, InputError
from fedcore.hub.client import HubClient, request_for
from fedcore.hub.coordinator import Coordinator
from fedcore.hub.membership import Membership
from fedcore.hub.migrations import assign_owners
from fedcore.hub.queries import ask_the_sites
from fedcore.models.classifier import Upload
from fedcore.models.contributions import Query
from fedcore.spec.experiment import Metadata
from tests.harness import asynchronous, experiment_of, federation
from tests.hub.guarded import guarded_hub, last_sequences, raw_answers

RESULTS = np.arange(200_000, dtype=float)  # two chunks
REPLY = b"one site's reply"


def named(name):
    return experiment_of().model_copy(update={"metadata": Metadata(name=name)})


def weights(megabytes, value=1):
    return Upload(weights={"w": np.full(megabytes * 2**18, value, np.float32)})


async def finish(bed, name):
    """Stores what a run that has succeeded leaves, and a step with single sites' replies. Gives its id."""
    hub, (sequence, request) = bed.hub, await Runs(bed.hub.js).request(name)
    run, attendance = request.id, Participation(counted=["a"], missing={}, rejected={})
    for step, reply in (("kmeans.1.assign", REPLY), ("train.1.fit", REPLY * 1000)):
        entry = Entry(result=await hub.kept(run).put(step, encode(reply)), attendance=attendance)
        await hub.journal(run).commit(step, entry)
    await hub.js.put(subjects.reply("a", run, "train.2.fit"), REPLY)
    await hub.js.put(subjects.released("a", run), pack(Released(names={"c1": "whiskers"}, pictures=[])))
    results = await hub.kept(run).put("results", encode(RESULTS))
    await Runs(hub.js).report(run, RunStatus(request=sequence, state="Succeeded", results=results), 0)
    return run


async def pulled(control, name):
    view = await control.find(name)
    return decode(object, await control.hub.kept(view.requested.request.id).get(view.status.results))


async def everything_stored(link):
    return [(stream, subject) for stream in await link.streams() for subject in await link.subjects(stream)]


async def reads(control, subject, after=None):
    try:
        return await control.call(object, Read(subject=subject, after=after))
    except InputError:
        return None


@asynchronous
async def test_raw_requests_with_a_submitters_login_reach_no_stream(each_server, tmp_path):
    async with guarded_hub(each_server, tmp_path, ["a"]) as bed:
        alice, eve = await asyncio.gather(bed.add_submitter("alice"), bed.add_submitter("eve"))
        await alice.submit(named("secret"))
        run, link = await finish(bed, "secret"), bed.hub.js
        stored, before = await everything_stored(link), await last_sequences(link)
        gets = [subjects.direct_get(stream, subject) for stream, subject in stored]
        assert all(await raw_answers(link.connection.client, gets))

        calls = ["STREAM.LIST", "STREAM.NAMES", "INFO"] + [
            (f"{call}.{stream}", {"seq": 1})
            for stream in before
            for call in ("STREAM.MSG.GET", "STREAM.INFO", "STREAM.PURGE", "STREAM.DELETE", "DIRECT.GET")
        ]
        as_alice = pack(Envelope(body=Read(subject=subjects.run_status(run))))
        attempts = [
            *gets,
            *(subjects.direct_get(stream, ">") for stream in before),
            *((subject, b"forged") for _, subject in stored),
            *(
                f"{prefix}.{call}" if isinstance(call, str) else (f"{prefix}.{call[0]}", call[1])
                for prefix in ("$JS.API", "fc.api")
                for call in calls
            ),
            (subjects.gateway("alice", alice.submitter.key, "read"), as_alice),
        ]
        client = eve.hub.js.connection.client
        overheard = [await client.subscribe(subject) for subject in (">", "fc.>", "_INBOX.>")]
        for target in (subjects.request("secret"), subjects.ownership(run), "$JS.API.STREAM.PURGE.KEPT"):
            await client.publish(subjects.own_gateway("read"), as_alice, reply=target)
        answers, own = await asyncio.gather(raw_answers(client, attempts), pulled(alice, "secret"))
        assert answers == [None] * len(attempts)
        assert (own == RESULTS).all()
        assert [ear.pending_msgs for ear in overheard] == [0] * 3
        assert await last_sequences(link) == before


@asynchronous
async def test_the_gateway_gives_a_run_to_its_owner_alone_and_single_replies_to_nobody(each_server, tmp_path):
    async with guarded_hub(each_server, tmp_path, ["a"]) as bed:
        alice, eve = await asyncio.gather(bed.add_submitter("alice"), bed.add_submitter("eve"))
        await alice.submit(named("secret"))
        run = await finish(bed, "secret")
        wild = [">", "fc.*.*", "fc.run.*", "fc.journal.*.>", f"fc.kept.{run}.>", f"fc.kept.{run}.>.0.results"]
        wild += [f"fc.kept.{run}.*.*.train.after-1", f"fc.up.*.released.{run}", subjects.EVERY_REQUEST]
        asked = [subject for _, subject in await everything_stored(bed.hub.js)] + wild
        assert [await reads(eve, subject, after) for subject in asked for after in (None, 0)] == [None] * 2 * len(asked)
        assert await eve.list_runs() == []

        found = {one[1]: one[2] for subject in asked if (one := await reads(alice, subject))}
        kinds = ["journal"] * 2 + ["kept"] * 2 + ["request", "run", "sites", "up"]
        assert sorted(subject.split(".")[1] for subject in found) == kinds
        assert not any(REPLY in content for content in found.values())
        assert [c.entry.attendance.counted async for _, c in alice.hub.journal(run).entries()] == [["a"], ["a"]]
        assert [released.names async for released in alice.hub.released("a", run)] == [{"c1": "whiskers"}]


@asynchronous
async def test_a_second_submitter_can_forge_nothing_that_steers_or_replaces_a_run(nats_server, tmp_path):
    async with guarded_hub(nats_server, tmp_path, ["a"]) as bed:
        alice, eve = await asyncio.gather(bed.add_submitter("alice"), bed.add_submitter("eve"))
        waiting = await eve.call(str, OpenDraft(name="secret", upload=None))  # while the name is free
        await alice.submit(named("secret"), weights(1))
        (sequence, request), text = (requested := await Runs(bed.hub.js).request("secret")), experiment_of().as_json()
        await Runs(bed.hub.js).report(request.id, RunStatus(request=sequence, state="Cancelled"), 0)
        (digest,) = request.upload.sizes

        def submission(run, name, signer):
            return Submit(run=run, name=name, experiment=text, signature=signer.sign(run, name, text, None))

        impostor = Submitter(name="alice", secret=eve.submitter.secret)
        foreign = BlobRef(scope="results", body=b"", sizes={})
        for call, words in [
            (OpenDraft(name="secret", upload=None), "Someone else's run"),
            (submission(waiting, "secret", eve.submitter), "Someone else's run"),
            (submission(request.id, "mine", eve.submitter), "not expecting"),
            (submission(await eve.call(str, OpenDraft(name="one", upload=None)), "one", impostor), "not signed"),
            (submission(await eve.call(str, OpenDraft(name="two", upload=None)), "two", alice.submitter), "not signed"),
            (OpenDraft(name="mine", upload=foreign), "cannot refer"),
            (PutChunk(subject=f"fc.kept.{request.id}.{digest}.2.upload", content=b"x"), "not expecting"),
            (PutChunk(subject=subjects.journal(request.id, "end"), content=b"x"), "not expecting"),
            (Share(run=request.id, submitter="eve", rights="steer"), "Only a run's submitter"),
        ]:
            with pytest.raises(InputError, match=words):
                await eve.call(object, call)
        for action in ("run", "suspend", "cancel", "remove"):
            assert not await eve.call(bool, Steer(name="secret", sequence=sequence, action=action))
        for nonsense in (b"", b"\xc1", pack({"body": {"call": "submit", "owner": "alice"}})):
            (answer,) = await raw_answers(eve.hub.js.connection.client, [(subjects.own_gateway("steer"), nonsense)])
            assert "malformed" in unpack(Answer, answer).error

        assert [one async for one in Runs(bed.hub.js).requests()] == [requested]
        assert decode(Upload, await bed.hub.kept(request.id).get(request.upload)).weights["w"].all()
        assert await alice.submit(named("secret"))  # its own submitter may reuse a cancelled run's name


@asynchronous
async def test_sharing_gives_just_the_rights_named_and_follows_the_key_not_the_name(nats_server, tmp_path):
    async with guarded_hub(nats_server, tmp_path, ["a"]) as bed:
        alice, bob, reader = await asyncio.gather(
            bed.add_submitter("alice"), bed.add_submitter("bob"), bed.add_submitter("reader", is_read_only=True)
        )
        await alice.submit(named("pets"))
        run = (await alice.find("pets")).requested.request.id
        await alice.share(run, "bob", "read")
        await alice.share(run, "reader", "steer")
        with pytest.raises(InputError, match="only to read"):
            await bob.set_desired_state("pets", "suspend")
        for act in (reader.set_desired_state("pets", "suspend"), reader.submit(named("own"))):
            with pytest.raises(InputError, match="read-only"):
                await act
        disguised = pack(Envelope(body=OpenDraft(name="own", upload=None)))
        (answer,) = await raw_answers(reader.hub.js.connection.client, [(subjects.own_gateway("read"), disguised)])
        assert "read-only" in unpack(Answer, answer).error

        await alice.share(run, "bob", "steer")
        await bob.set_desired_state("pets", "suspend")
        assert (await reader.find("pets")).state == "Suspending"
        with pytest.raises(InputError, match="Only a run's submitter"):
            await bob.share(run, "reader", "none")
        await alice.share(run, "bob", "none")
        assert await bob.look_for("pets") is None

        await finish(bed, "pets")
        await Membership(bed.hub.js, "submitter").cut_off("alice")
        namesake = await bed.add_submitter("alice")
        assert await namesake.look_for("pets") is None
        await HubClient(bed.hub.js).share(run, "alice", "steer")
        assert (await pulled(namesake, "pets") == await pulled(reader, "pets")).all()
        await namesake.delete("pets")
        assert await HubClient(bed.hub.js).list_runs() == []


@asynchronous
async def test_a_submitter_cannot_fill_the_store(nats_server, tmp_path, monkeypatch):
    async def kept():
        return (await bed.hub.js.streams())["KEPT"]["bytes"] // 2**20

    async with guarded_hub(nats_server, tmp_path) as bed:
        eve = await bed.add_submitter("eve", gigabytes=5 / 1024)
        for value in range(3):  # submissions that are abandoned once their files are up
            files = encode(weights(3, value))
            run = await eve.call(str, OpenDraft(name="abandoned", upload=BlobRef.of("upload", files)))
            (digest,) = (await eve.hub.kept(run).put("upload", files)).sizes
        for subject, size in ((f"{digest}.4", CHUNK), (f"{digest}.3", CHUNK), (f"{'0' * 64}.0", 1)):
            with pytest.raises(InputError, match="not expecting"):
                await eve.call(object, PutChunk(subject=f"fc.kept.{run}.{subject}.upload", content=bytes(size)))
        assert await kept() == 3

        assert [await eve.submit(named("first"), weights(2)) for _ in range(2)] == [True, False]
        with pytest.raises(InputError, match="does not fit"):
            await eve.submit(named("second"), weights(3))
        assert await kept() == 2
        monkeypatch.setattr("fedcore.hub.gateway.MAX_RUNS", 2)
        assert await eve.submit(named("second"))
        with pytest.raises(InputError, match="does not fit"):
            await eve.submit(named("third"))


@asynchronous
async def test_the_sites_are_asked_only_about_a_run_that_the_asker_may_steer(nats_server, tmp_path):
    async def query_sites(fed, query):
        asked.append(query.run)
        raise FedcoreError("The sites were asked.")

    async with guarded_hub(nats_server, tmp_path, ["a"]) as bed:
        alice, eve = await asyncio.gather(bed.add_submitter("alice"), bed.add_submitter("eve"))
        await alice.submit(named("pets"))
        run, asked = await finish(bed, "pets"), []
        await alice.share(run, "eve", "read")
        await alice.delete("pets")  # its sites still have their accounts
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedcore.pipeline.conduct.relay", query_sites)
            async with bed.meanwhile(Coordinator(bed.hub.js, "one", Storage()).serve()):
                for control, about, words in [(eve, run, "may steer"), (eve, "*", "may steer"), (alice, run, "were")]:
                    query = Query(run=about, sites=["a"], gradients=np.zeros((1, 2), np.float32))
                    with pytest.raises(FedcoreError, match=words):
                        await ask_the_sites(control, named("pets"), query)
        assert asked == [run]
        assert await alice.list_runs() == []  # a question that fails is removed too


@asynchronous
async def test_a_run_from_before_there_were_owners_goes_to_whoever_signed_what_its_sites_saw(nats_server, tmp_path):
    def signed(name, run, submitter):
        request = request_for(named(name), run)
        return request.model_copy(update={"signature": submitter and submitter.sign(*request.proposal.signed_parts)})

    alice, eve = Submitter(name="alice"), Submitter(name="eve")
    begun = [signed("hers", "aa", alice), signed("keepers", "bb", None)]
    altered = signed("altered", "dd", alice).model_copy(update={"experiment": "{}"})
    stored = [signed("theft", "aa", eve), signed("other", "bb", eve), *begun, signed("pending", "cc", eve), altered]
    async with federation(nats_server, tmp_path, []) as bed:
        for request in stored:
            await Runs(bed.hub.js).ask(request, after=None)
        for request in begun:
            await bed.hub.propose(request.proposal)
        await assign_owners(bed.hub.js)
        owners = [(await HubClient(bed.hub.js).owners.of(run)).owner for run in ("aa", "bb", "cc", "dd")]
        assert [owner and owner.key for owner in owners] == [alice.key, None, eve.key, None]
