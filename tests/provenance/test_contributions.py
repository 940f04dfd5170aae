import numpy as np
import pytest

from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.training import tasks
from fedcore.analyses.training.contributions import ContributionTracker
from fedcore.analyses.training.trainable import trainable_of
from fedcore.analyses.training.update import Update
from fedcore.analyses.training.workflow import NO_OBSERVER, Training
from fedcore.bus import subjects
from fedcore.core.errors import InputError
from fedcore.pipeline.conduct import conduct
from fedcore.spec.experiment import ProvenanceSpec
from tests.harness import asynchronous, experiment_of, federation
from tests.sites import model_of, write_splits
from tests.training.test_workflow import scripted

SIZES = {"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}


def training_of(start, spec, **provenance):
    parts = trainable_of(start, spec.train)
    return Training(
        start,
        spec.train,
        parts,
        NO_OBSERVER,
        ContributionTracker.of(start.weights, parts, spec.train, ProvenanceSpec(**provenance)),
    )


@pytest.fixture
def sent(monkeypatch):
    """The sites' training is replaced by random steps, and each one's site and size is listed."""
    steps = []

    def run(self, site) -> Update:
        before = self.model.weights
        after = {
            name: array + site.random.uniform(0, 0.1, array.shape).astype(array.dtype) for name, array in before.items()
        }
        steps.append((site.name, {name: after[name] - before[name] for name in before}))
        return Update.between(before, after, self.parts, SIZES[site.name], 1)

    monkeypatch.setattr(tasks.Train, "run", run)
    return steps


def sites_in(folder, **splits):
    data = write_splits(folder / "images", train={"cat": 1, "dog": 1})
    return dict.fromkeys(SIZES, data) | (
        {"a": write_splits(folder / "a", train={"cat": 1}, **splits)} if splits else {}
    )


@pytest.mark.parametrize(
    ("strategy", "fraction"),
    [("fedavg", 0.4), ("fedavgm", 0.4), ("fedbuff", 1), ("median", 0.8), ("trimmed-mean", 1), ("krum", 1)],
)
@asynchronous
async def test_the_contributions_add_up_to_the_change_in_the_weights(nats_server, tmp_path, sent, strategy, fraction):
    rate = {"serverLearningRate": 0.7} if strategy in ("fedavgm", "fedbuff") else {}
    spec = experiment_of(train={"rounds": 4, "strategy": strategy, **rate}, participation={"fraction": fraction}).spec
    async with federation(nats_server, tmp_path, sites_in(tmp_path)) as bed:
        fed, start = bed.coordinator(spec), model_of()
        trained = await training_of(start, spec).run(fed, await take_census(fed, spec))
    whole = trained.contributions.whole_run
    change = whole.layout.vector(trained.best.weights) - whole.layout.vector(start.weights)
    assert change.min() > 0
    np.testing.assert_allclose(whole.by_site.sum(axis=0), change, atol=1e-5)


@asynchronous
async def test_the_best_rounds_contributions_are_kept_and_storage_does_not_grow(
    nats_server, tmp_path, sent, monkeypatch
):
    scripted(monkeypatch, [5, 9, 7, 8, 6, 5, 5])
    spec = experiment_of(train={"rounds": 7}, participation={"fraction": 0.4}).spec
    async with federation(nats_server, tmp_path, sites_in(tmp_path, val={"cat": 1})) as bed:
        fed, start = bed.coordinator(spec), model_of()
        census = await take_census(fed, spec)
        whole, rounds, _ = (await training_of(start, spec, keep_rounds=2).run(fed, census)).contributions
        shelved = {name.rpartition(".")[2] for name in await bed.hub.js.subjects(subjects.KEPT) if "shelf-" in name}
        replayed, *_ = (await training_of(start, spec, keep_rounds=2).run(bed.coordinator(spec), census)).contributions

    by_round = [dict(sent[index : index + 2]) for index in range(0, len(sent), 2)]
    expected = {}
    for steps in by_round[:2]:
        for site, step in steps.items():
            share = SIZES[site] / sum(map(SIZES.get, steps))
            expected[site] = expected.get(site, 0) + share * whole.layout.vector(step)
    np.testing.assert_allclose(whole.by_site, [expected[site] for site in sorted(expected)], atol=1e-6)
    assert [number for number, _ in rounds] == [2, 6, 7]
    for number, updates in rounds:
        steps = by_round[number - 1]
        np.testing.assert_allclose(
            updates.by_site, [whole.layout.vector(steps[site]) for site in sorted(steps)], atol=1e-6
        )
    assert len(by_round) == 7
    np.testing.assert_array_equal(replayed.by_site, whole.by_site)
    # The best round's and the last two, and the one before them, which only the next round would drop.
    assert {scope for scope in shelved if "weights" in scope} == {f"shelf-weights-{number}" for number in (2, 5, 6, 7)}


@asynchronous
async def test_provenance_keeps_the_step_keys_that_stored_journals_have(nats_server, tmp_path, sent):
    experiment = experiment_of(model={"name": "small_cnn"}, train={"rounds": 1}, provenance={}).for_sites(1)
    data = write_splits(tmp_path / "a", train={"cat": 1, "dog": 1}, val={"cat": 1})
    async with federation(nats_server, tmp_path, {"a": data}) as bed:
        results = await conduct(bed.coordinator(experiment.spec), experiment)
    assert "provenance.mistakes" in results.steps


def test_a_run_that_would_keep_too_much_is_refused_with_its_size():
    tracker = training_of(model_of(), experiment_of(train={}).spec).tracker
    each = 4 * tracker.layout.size / 1e9
    tracker.check_size(sites=1000, sampled=10, max_gigabytes=1024 * each)
    with pytest.raises(InputError, match=r"for 1000 sites .* Set keepRounds to 0 .* spec.provenance.maxGigabytes"):
        tracker.check_size(sites=1000, sampled=10, max_gigabytes=1022 * each)
