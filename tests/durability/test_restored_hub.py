"""A hub whose store has gone back in time or is damaged, under a coordinator and sites that have not."""

from collections import defaultdict

import pytest

from fedcore.bus.blobs import BlobMissingError
from fedcore.bus.subjects import token
from fedcore.hub.cleanup import end
from fedcore.hub.client import request_for
from fedcore.hub.partial_results import HasEndedError, results_so_far
from fedcore.privacy.secagg.pairwise import PairwiseClient
from fedcore.site.audit_log import AppendOnlyLog
from fedcore.site.budget import Charge
from tests.durability.bed import PASSES, TOTAL, toy_hub
from tests.harness import RUN, asynchronous, eventually, experiment_of, federation
from tests.toys import Scale, computed, held_up


@pytest.mark.parametrize("is_secure", [False, True])
@asynchronous
async def test_a_backup_nine_rounds_old_repeats_them_with_what_the_sites_had_staged(
    nats_server, tmp_path, monkeypatch, is_secure
):
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=2, privacy={"secureAggregation": is_secure})
        await hub.back_up()
        await hub.until_paused(11)
        await hub.restore()
        assert await hub.total() == TOTAL
        assert computed["a"] == PASSES + 9
        assert await hub.setbacks() == {}


@asynchronous
async def test_rounds_repeated_from_the_middle_of_a_secure_sum_are_charged_and_reuse_no_mask(
    nats_server, tmp_path, monkeypatch
):
    replies_by_mask, masked = defaultdict(set), PairwiseClient.masked

    def watched(client, masking, reply):
        sent = masked(client, masking, reply)
        replies_by_mask[client.public_key(), masking.pairing.nonce].add(sent.words.tobytes())
        return sent

    monkeypatch.setattr(PairwiseClient, "masked", watched)
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        hub.has_noise = True
        await hub.submit(pause_after=2, privacy={"secureAggregation": True})
        held_up.add("a")
        hub.pause_after = 5
        await eventually(lambda: computed["a"] == 3)  # the sum's nonce is in the backup, and its reply is not
        await hub.back_up()
        held_up.clear()
        await hub.until_paused(5)
        await hub.restore()
        assert await hub.total() == pytest.approx(TOTAL, abs=0.1)

        assert {len(replies) for replies in replies_by_mask.values()} == {1}
        sent = {line.digest for line in hub.bed.sent_by("a") if line.noise}
        charges = AppendOnlyLog(Charge, tmp_path / "state" / token("a") / "spent.jsonl")
        assert {charge.reply.split()[-1] for charge in charges} == sent
        repeats = sum(sites["a"].repeats for sites in (await hub.setbacks()).values() if "a" in sites)
        assert (len(sent), repeats) == (PASSES + 3, 3)


@pytest.mark.parametrize("stream", ["JOURNAL", "KEPT", "TASKS", "NOTICES", "STATUSES", "BROADCAST", "UP_a"])
@asynchronous
async def test_a_truncated_file_of_the_store_is_recovered_from_or_has_advice_that_works(
    nats_server, tmp_path, monkeypatch, stream
):
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=4)
        held_up.add("b")
        hub.pause_after = None
        await eventually(lambda: computed["b"] == 5)
        async with hub.broker_down():
            blocks = list(hub.store.glob(f"**/{stream}/msgs/*.blk"))
            assert blocks
            for block in blocks:
                block.write_bytes(block.read_bytes()[: block.stat().st_size // 2])
        held_up.clear()
        if failure := (await hub.final_view()).status.failure:
            assert '"fedcore cancel test", then submit it again' in failure.message
            await hub.control.set_desired_state("test", "cancel")
            await hub.final_view()
            await hub.submit()
        assert await hub.total() == TOTAL


@asynchronous
async def test_a_broker_that_is_started_anew_gets_past_a_damaged_queue(nats_server, tmp_path, monkeypatch):
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=4)
        async with hub.broker_down():
            (state,) = hub.store.glob("**/TASKS/obs/b/o.dat")
            state.write_bytes(state.read_bytes()[:3])
            hub.bed.deployment.broker(nats_server)
        assert await hub.total() == TOTAL


@asynchronous
async def test_blobs_that_went_with_the_end_of_a_run_are_not_taken_for_damage(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        fed, request = bed.coordinator(), request_for(experiment_of(), RUN)
        await fed.sum("census", Scale())
        await fed.sum("model", Scale())
        await bed.hub.kept(RUN).drop("model")
        with pytest.raises(BlobMissingError):
            await results_so_far(bed.hub, request)
        await end(bed.hub, RUN, None)
        with pytest.raises(HasEndedError):
            await results_so_far(bed.hub, request)


@asynchronous
async def test_a_run_that_makes_no_progress_says_so_and_for_whom(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.hub.run_controller.STALLED_AFTER", 1.5)
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=1)
        held_up.add("b")
        hub.pause_after = None
        async for view in hub.control.follow("test"):
            if "b: It is 50% through its task." in (view.message or ""):
                break
        assert view.state == "Waiting"
        assert view.message.startswith("The run has made no progress for ")
        held_up.clear()
        assert await hub.total() == TOTAL
