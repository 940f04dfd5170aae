import asyncio
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from fedcore.core.errors import FedcoreError, InputError
from fedcore.privacy.secagg.tasks import RevealShares, Shares
from fedcore.site.executor import Executor
from tests.harness import RUN, asynchronous, eventually, federation
from tests.toys import FIVE, SITES, Scale, computed, double_until

pytestmark = pytest.mark.usefixtures("_quick_redelivery")

SECURE = {"secureAggregation": True}
PHASES = ["AdvertiseKeys", "ShareSecrets", "Scale", "RevealShares"]
# Each phase with a quorum under which it is held. Without one, a sum waits for every site.
HELD = [*((2, phase) for phase in PHASES), (None, "AdvertiseRunKey"), (None, "Scale")]
BY = 1 / 3  # which no fixed point holds exactly


@pytest.fixture
def faults(monkeypatch):
    """By site: the task at which it `fails`, or at which it `hangs` for as long as it is listed."""
    faults, answer = SimpleNamespace(fails={}, hangs={}, fired=set()), Executor.answer

    def with_faults(executor, assignment, parameters, progress):
        site = executor._settings.name
        if assignment.task in (faults.fails.get(site), faults.hangs.get(site)):
            faults.fired.add(site)
        if faults.fails.get(site) == assignment.task:
            raise FedcoreError("It is gone.")
        while faults.hangs.get(site) == assignment.task:
            progress(1, 2)
            time.sleep(0.01)
        return answer(executor, assignment, parameters, progress)

    monkeypatch.setattr(Executor, "answer", with_faults)
    return faults


def check(total, sites):
    assert total.examples == len(sites)
    np.testing.assert_allclose(total.values, BY * sum(map(FIVE.get, sites)), rtol=0, atol=len(sites) * 2.0**-25)


@asynchronous
async def test_it_equals_the_plain_sum_with_dropouts_up_to_the_threshold_at_any_phases(nats_server, tmp_path, faults):
    cases = [{}, *({"b": one} for one in PHASES), *({"a": one, "d": other} for one in PHASES for other in PHASES)]
    async with federation(nats_server, tmp_path, list(FIVE)) as bed:
        fed = bed.coordinator(privacy=SECURE, quorum=3)
        for number, faults.fails in enumerate(cases):
            faults.fired.clear()
            total = await fed.sum(f"s{number}", Scale(by=BY))
            counted = [site for site in sorted(FIVE) if faults.fails.get(site) in (None, "RevealShares")]
            check(total, counted)
            heard = await fed.participation(f"s{number}")
            assert (heard.counted, set(heard.rejected)) == (counted, FIVE.keys() - counted)
            assert faults.fired == faults.fails.keys()
        assert [await bed.messages_in(stream) for stream in ("TASKS", "BROADCAST", "UP_a")] == [0, 0, 0]
        assert {one.masked for one in bed.sent_by("e") if one.task == "Scale"} == {True}


@pytest.mark.parametrize("phase", PHASES)
@asynchronous
async def test_a_site_that_falls_silent_is_left_behind_at_the_deadline(nats_server, tmp_path, faults, phase):
    async with federation(nats_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        (silent,) = SITES.keys() - {"a", "b"}
        await bed.start(silent, slot=type(bed._slot)())
        faults.hangs[silent] = phase
        fed = bed.coordinator(privacy=SECURE, quorum=2, deadline="1s")
        total = await fed.sum("s", Scale(by=BY))
        counted = (await fed.participation("s")).counted
        check(total, counted)
        assert silent not in counted or phase == "RevealShares"


@pytest.mark.parametrize("phase", PHASES)
@asynchronous
async def test_beyond_the_threshold_it_reveals_nothing_and_says_so(nats_server, tmp_path, faults, phase):
    faults.fails = dict.fromkeys("abd", phase)
    async with federation(nats_server, tmp_path, list(FIVE)) as bed:
        with pytest.raises(FedcoreError, match="A secure sum of fewer than 3 sites reveals nothing"):
            await bed.coordinator(privacy=SECURE, quorum=1).sum("s", Scale(by=BY))
        sent = [one for site in FIVE for one in bed.sent_by(site) if one.kind != "error"]
        assert sum(one.task == "RevealShares" for one in sent) <= (2 if phase == "RevealShares" else 0)
        assert all(one.masked for one in sent if one.task == "Scale")

        faults.fails.clear()
        fed = bed.coordinator(privacy=SECURE, quorum=1)
        check(await fed.sum("s", Scale(by=BY)), (await fed.participation("s")).counted)


def among_two(bed, faults, quorum):
    """A new coordinator, whose sums are of a and b. Under a quorum it also asks c, which is gone."""
    faults.fails["c"] = PHASES[0]
    return bed.coordinator(privacy=SECURE, quorum=quorum).among("abc" if quorum else "ab")


@pytest.mark.parametrize(("quorum", "phase"), HELD)
@asynchronous
async def test_the_coordinator_and_a_site_may_restart_at_any_phase(nats_server, tmp_path, faults, quorum, phase):
    faults.hangs["b"] = phase
    async with federation(nats_server, tmp_path, list("abc")) as bed:
        async with bed.meanwhile(among_two(bed, faults, quorum).sum("s", Scale(by=BY))):
            await eventually(lambda: "b" in faults.fired)
        await bed.stop("a")
        await bed.start("a")
        faults.hangs.clear()
        check(await among_two(bed, faults, quorum).sum("s", Scale(by=BY)), "ab")
        assert computed == {"a": 1, "b": 1}
        await bed.stop("a")
        check(await among_two(bed, faults, quorum).sum("s", Scale(by=BY)), "ab")  # a replay needs no site


@pytest.mark.parametrize(("quorum", "phase"), [held for held in HELD if not held[1].startswith("Advertise")])
@asynchronous
async def test_it_starts_afresh_if_a_site_that_it_needs_loses_its_disk(nats_server, tmp_path, faults, quorum, phase):
    faults.hangs["b"] = phase
    async with federation(nats_server, tmp_path, list("abc")) as bed:
        pending = asyncio.create_task((fed := among_two(bed, faults, quorum)).sum("s", Scale(by=BY)))
        await eventually(lambda: "b" in faults.fired)
        shutil.rmtree(tmp_path / "state/b" / RUN)
        faults.hangs.clear()
        check(await pending, "ab")
        assert await fed.staged_in("s") == {"a": "s.again-2", "b": "s.again-2"}
        check(await among_two(bed, faults, quorum).sum("s", Scale(by=BY)), "ab")


@asynchronous
async def test_sums_that_wait_for_every_site_take_one_round_each_and_never_share_a_mask(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list(FIVE)) as bed:
        fed = bed.coordinator(privacy=SECURE)
        for key, sites in {"all": list(FIVE), "again": list(FIVE), "some": list("abd")}.items():
            check(await fed.among(sites).sum(key, Scale(by=BY)), sites)
        keys, *replies = bed.sent_by("a")
    assert (keys.task, [(one.task, one.masked) for one in replies]) == ("AdvertiseRunKey", [("Scale", True)] * 3)
    assert len({one.digest for one in replies}) == 3  # although a's own numbers are the same each time


@asynchronous
async def test_a_wrong_mask_gives_an_error_and_never_a_wrong_sum(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.privacy.secagg.pairwise.agreed", lambda *_: os.urandom(32))
    async with federation(nats_server, tmp_path, ["a", "b"]) as bed:
        with pytest.raises(FedcoreError, match="did not come out"):
            await bed.coordinator(privacy=SECURE).sum("s", Scale())


@asynchronous
async def test_a_wrong_share_gives_an_error_and_never_a_wrong_sum(nats_server, tmp_path, monkeypatch):
    def wrong(task, site) -> Shares:
        return Shares(of=dict.fromkeys(task.survivors, bytes(33)))

    monkeypatch.setattr(RevealShares, "run", wrong)
    async with federation(nats_server, tmp_path, list("abc")) as bed:
        with pytest.raises(FedcoreError, match="did not come out"):
            await bed.coordinator(privacy=SECURE, quorum=2).sum("s", Scale())


@pytest.mark.parametrize(("fault", "words"), [("nan", "NaN"), ("empty", "examples lies outside"), ("shape", "float64")])
@asynchronous
async def test_a_site_holds_back_what_the_hub_would_have_rejected(nats_server, tmp_path, fault, words):
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        fed = bed.coordinator(privacy=SECURE, quorum=2)
        check(await fed.sum("s", Scale(by=BY, faults={"a": fault})), SITES.keys() - {"a"})
        assert words in (await fed.participation("s")).rejected["a"]


@asynchronous
async def test_it_serves_loops_and_optional_sums_and_refuses_single_replies(nats_server, tmp_path, faults):
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        fed = bed.coordinator(privacy=SECURE)
        assert (await double_until(fed, 8)).values[0] == 111 * 7
        assert await bed.messages_in("KEPT") == 1
        with pytest.raises(InputError, match="needs each site's reply"):
            await fed.collect("each", Scale())
        with pytest.raises(InputError, match="needs 2 sites, and only a would"):
            await fed.among(["a"]).sum("alone", Scale())
        faults.fails = dict.fromkeys("ab", "Scale")
        assert (await fed.sum("optional", Scale(), wait_for="deadline")).examples == 0
