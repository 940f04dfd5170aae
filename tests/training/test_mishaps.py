"""Real training through what goes wrong in a federation."""

import asyncio

import numpy as np
import pytest
import torch

from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.update import Update
from fedcore.federation.federation import JournalledFederation
from fedcore.models.classifier import Classifier
from fedcore.models.networks import Network
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline.conduct import conduct
from fedcore.protocol.site import State
from fedcore.runs.report import findings_of
from fedcore.runs.summary import summarise
from tests.harness import asynchronous, eventually, experiment_of, federation
from tests.sites import write_splits

FEW = {"cat": 4, "dog": 4}


@pytest.fixture
def sites(tmp_path):
    return {site: write_splits(tmp_path / site, ord(site), train=FEW, val=FEW, test=FEW) for site in "abc"}


def small(rounds, sites=3, train=(), **spec):
    train = {"rounds": rounds, "localEpochs": 1, **dict(train)}
    return experiment_of(model={"name": "small_cnn"}, train=train, **spec).for_sites(sites)


async def run(server, folder, sites, experiment):
    async with federation(server, folder, sites) as bed:
        return await conduct(bed.coordinator(experiment.spec), experiment)


@asynchronous
async def test_batchnorms_counter_stays_a_0_d_int64_and_strict_loading_passes(nats_server, tmp_path, sites):
    results = await run(nats_server, tmp_path, sites, small(2))
    results.model.with_weights(results.training.final).save(tmp_path / "model.safetensors")
    model = Classifier.load(tmp_path / "model.safetensors")
    counters = [array for name, array in model.weights.items() if name.endswith("num_batches_tracked")]
    assert {(counter.shape, counter.dtype.name) for counter in counters} == {((), "int64")}
    Network(model.card).load_state_dict(
        {name: torch.tensor(array) for name, array in model.weights.items()}, strict=True
    )


@pytest.mark.parametrize(("field", "reason"), [("change", "NaN"), ("examples", "examples lies outside")])
@asynchronous
async def test_an_update_of_nan_or_no_examples_is_rejected_by_name(
    nats_server, tmp_path, sites, monkeypatch, field, reason
):
    honest = Train.run

    def spoil(self, site) -> Update:
        update = honest(self, site)
        spoilt = {"examples": 0.0, "change": {name: array * np.nan for name, array in update.change.items()}}
        return update.model_copy(update={field: spoilt[field]}) if site.name == "b" else update

    monkeypatch.setattr(Train, "run", spoil)
    results = await run(nats_server, tmp_path, sites, small(2, participation={"quorum": 2}))
    for record in results.training.history.rounds:
        assert (record.attendance.counted, reason in record.attendance.rejected["b"]) == (["a", "c"], True)
    assert all(np.isfinite(array).all() for array in results.training.final.values())


@asynchronous
async def test_a_coordinator_that_dies_after_two_of_three_fedadam_replies_changes_nothing(nats_server, tmp_path, sites):
    experiment = small(3, train={"strategy": "fedadam"})
    undisturbed = await run(nats_server, tmp_path / "calm", sites, experiment)

    def trained(site):
        return [sent.step for sent in bed.sent_by(site) if sent.kind == "train"]

    async with federation(nats_server, tmp_path / "rough", sites) as bed:
        fed = bed.coordinator(experiment.spec)
        with pytest.MonkeyPatch.context() as patch:
            second_round, go_on, combine = asyncio.Event(), asyncio.Event(), JournalledFederation.combine

            async def pause(self, key, task, *rest, **more):
                if isinstance(task, Train) and trained("a"):
                    second_round.set()
                    await go_on.wait()
                return await combine(self, key, task, *rest, **more)

            patch.setattr(JournalledFederation, "combine", pause)
            async with bed.meanwhile(conduct(fed, experiment)):
                await second_round.wait()  # by now it has moments to lose
                await bed.stop("c")
                go_on.set()
                await eventually(lambda: len(trained("a")) == len(trained("b")) == 2)
        assert len(trained("c")) == 1
        await bed.start("c")
        results = await conduct(bed.coordinator(experiment.spec), experiment)
    assert weights_digest(results.training.final) == weights_digest(undisturbed.training.final)


@asynchronous
async def test_a_site_that_stops_in_round_1_and_starts_in_round_3_rejoins(nats_server, tmp_path, sites, monkeypatch):
    experiment = small(5, participation={"quorum": 2, "deadline": "5s"})
    async with federation(nats_server, tmp_path, sites) as bed:
        fed, combine, rounds = bed.coordinator(experiment.spec), JournalledFederation.combine, []

        async def come_and_go(self, key, task, *rest, **more):
            rounds.extend([key] * isinstance(task, Train))
            if isinstance(task, Train) and len(rounds) in (1, 3):
                await (bed.stop if len(rounds) == 1 else bed.start)("c")
            if isinstance(task, Train) and len(rounds) == 5:  # these rounds can be quicker than a worker's start
                await eventually(lambda: not bed.presence.is_away("c"))
            return await combine(self, key, task, *rest, **more)

        monkeypatch.setattr(JournalledFederation, "combine", come_and_go)
        summary = summarise(await conduct(fed, experiment))
    taking_part = ["c" in record["sites"] for record in summary["train"]["rounds"]]
    assert (taking_part[:2], taking_part[-1]) == ([False, False], True)
    told = {finding.evidence: finding.sentence for finding in findings_of(summary)}
    assert told["participation"].endswith(f"without a site: c in {taking_part.count(False)} of 5.")


@asynchronous(seconds=400)
async def test_a_hundred_monitored_rounds_end_with_an_unmonitored_runs_weights(nats_server, tmp_path, sites):
    ends = [
        await run(nats_server, tmp_path / str(len(extra)), {"a": sites["a"]}, small(100, sites=1, **extra))
        for extra in ({}, {"monitor": {"probeImages": 1, "deletionSteps": 2}})
    ]
    assert len(ends[1].monitored.readings) == 100
    assert weights_digest(ends[0].training.final) == weights_digest(ends[1].training.final)


@asynchronous
async def test_sites_that_lose_their_note_of_a_validation_still_have_their_curves(
    nats_server, tmp_path, sites, monkeypatch
):
    noted, lost = State.noted, []

    def lose_the_first_two(state, kind):
        return noted(state, kind) if len(lost) == 2 else lost.append(kind)

    monkeypatch.setattr(State, "noted", lose_the_first_two)
    results = await run(nats_server, tmp_path, sites, small(1))
    (record,) = results.training.history.rounds
    assert len(results.steps["train.1.val-by-site-lost"].counted) == 2
    assert sum(record.val_by_site[site]["loss"] for site in "abc") / 3 == pytest.approx(record.val.loss)
