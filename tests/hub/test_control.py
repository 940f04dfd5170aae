import asyncio
import shutil
import time

import numpy as np
import pytest

from fedcore.bus.codec import decode
from fedcore.bus.messages import RunStatus
from fedcore.core.errors import InputError, OtherVersionError
from fedcore.hub.cleanup import drop_blobs
from fedcore.hub.client import HubClient
from fedcore.models.classifier import Upload
from fedcore.pipeline import conduct as pipeline
from tests.durability.bed import toy_hub
from tests.harness import asynchronous, experiment_of, federation
from tests.toys import SITES


@asynchronous
async def test_of_many_who_submit_the_same_experiment_one_starts_a_run(each_server, tmp_path):
    async with federation(each_server, tmp_path, []) as bed:
        control = HubClient(bed.hub.js)
        assert sum(await asyncio.gather(*(control.submit(experiment_of()) for _ in range(10)))) == 1
        assert [view.state for view in await control.list_runs()] == ["Pending"]
        await control.set_desired_state("test", "cancel")
        assert (await control.find("test")).state == "Cancelling"
        with pytest.raises(InputError, match="was to be cancelled"):
            await control.submit(experiment_of())


@asynchronous
async def test_a_run_that_another_workflow_began_is_not_replayed(nats_server, tmp_path, monkeypatch):
    async with federation(nats_server, tmp_path, []) as bed:
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "WORKFLOW", pipeline.WORKFLOW - 1)
            await pipeline._begin(bed.coordinator(), experiment_of())
        with pytest.raises(OtherVersionError):
            await pipeline._begin(bed.coordinator(), experiment_of())


@asynchronous
async def test_the_same_weights_are_stored_once_and_other_weights_are_another_experiment(nats_server, tmp_path):
    experiment = experiment_of(model={"weights": "ours.pt"})
    ones, zeros = (Upload(weights={"w": np.full(500_000, value, np.float32)}) for value in (1, 0))
    async with federation(nats_server, tmp_path, []) as bed:
        control = HubClient(bed.hub.js)
        assert [await control.submit(experiment, ones) for _ in range(2)] == [True, False]
        with pytest.raises(InputError, match="a different Experiment"):
            await control.submit(experiment, zeros)
        request = (await control.runs.request("test")).request
        assert decode(Upload, await bed.hub.kept(request.id).get(request.upload)).weights["w"].all()
        assert await bed.messages_in("KEPT") == 2  # chunks


@pytest.mark.parametrize("has_succeeded", [False, True])
@asynchronous
async def test_a_run_whose_request_is_lost_is_listed_with_advice_that_works(
    nats_server, tmp_path, monkeypatch, has_succeeded
):
    monkeypatch.setattr("tests.durability.bed.PASSES", 2)
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        control = hub.control
        await hub.submit(pause_after=1)
        if has_succeeded:
            await hub.total()
        run = (await control.find("test")).requested.request.id
        async with hub.broker_down():
            (messages,) = hub.store.glob("**/REQUESTS/msgs")
            shutil.rmtree(messages)

        (view,) = await control.list_runs()
        assert (view.requested.request.id, view.state) == (run, "Failed")
        assert '"fedcore delete test" and submit it again' in view.message
        with pytest.raises(InputError, match="has lost this run's request"):
            await control.find("test")
        await control.delete("test")
        assert (await control.list_runs(), await hub.bed.messages_in("KEPT")) == ([], 0)

        await hub.submit()
        assert await hub.total() == (1 + 2) * sum(SITES.values())
        await drop_blobs(control.hub, (await control.find("test")).requested.request.id)
        await control.hub.js.purge("REQUESTS", "fc.request.test")  # a deletion that is cut short is no loss
        assert await control.list_runs() == []


@asynchronous
async def test_a_run_with_no_coordinator_is_told_from_one_whose_clock_is_behind(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.hub.client.OVERDUE", 0.5)
    async with federation(nats_server, tmp_path, []) as bed:
        control = HubClient(bed.hub.js)
        await control.submit(experiment_of())
        sequence, request = await control.runs.request("test")

        async def report_an_hour_behind():
            while True:
                status = RunStatus(request=sequence, state="Running", written=time.time() - 3600)
                await control.runs.report(request.id, status, (await control.runs.status(request.id)).sequence)
                await asyncio.sleep(0.02)

        async with bed.meanwhile(report_an_hour_behind()):
            await asyncio.sleep(0.2)
            assert (await control.find("test")).state == "Running"
        await asyncio.sleep(0.1)
        assert "No coordinator is reporting" in (await control.find("test")).message
