import shutil

import numpy as np
import pytest

from fedcore.analyses.evaluation.tasks import OwnValidation, Personal, Validate
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.update import Update
from fedcore.core.errors import InputError
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline.conduct import conduct
from fedcore.problems.tallies import ConfusionStats
from fedcore.runs.summary import summarise
from fedcore.site.egress import Egress
from tests.harness import asynchronous, experiment_of, federation
from tests.sites import write_splits

BOTH = {"cat": 6, "dog": 6}
ALL = {"train": BOTH, "val": BOTH, "test": BOTH}


async def run_on(server, folder, sites, **spec):
    experiment = experiment_of(model={"name": "small_cnn"}, **spec).for_sites(len(sites))
    async with federation(server, folder, sites) as bed:
        return await conduct(bed.coordinator(experiment.spec), experiment)


def scripted(monkeypatch, rights):
    """Validation gets that many of 10 right in each round."""
    script = iter(rights)

    def validate(self, site) -> ConfusionStats:
        right = next(script)
        site.state.note(OwnValidation(round=self.noted_round or 0))
        return ConfusionStats(confusion=np.array([[right, 10 - right], [0, 10]]), loss=10 - right)

    monkeypatch.setattr(Validate, "run", validate)


@asynchronous
async def test_training_stops_early_lowers_its_rate_and_keeps_the_best_and_the_final(
    nats_server, tmp_path, monkeypatch
):
    scripted(monkeypatch, [5, 9, 7, 8, 6, 10])
    honest, given = Train.run, []

    def run(self, site) -> Update:
        given.append(self)
        return honest(self, site)

    monkeypatch.setattr(Train, "run", run)
    train = {
        "earlyStopping": {"patience": 3},
        "plateau": {"patience": 1},
        "overrides": [{"fromRound": 5, "localEpochs": 1}],
    }
    results = await run_on(nats_server, tmp_path, {"a": write_splits(tmp_path / "a", **ALL)}, train=train)
    summary = summarise(results)["train"]
    assert (summary["bestRound"], summary["stoppedEarly"]) == (2, True)
    assert [task.settings.learning_rate for task in given] == pytest.approx([1e-3] * 4 + [1e-4])
    assert [record["localEpochs"] for record in summary["rounds"]] == [2, 2, 2, 2, 1]
    assert weights_digest(given[2].model.weights) == weights_digest(results.model.weights)
    assert weights_digest(results.training.final) not in {weights_digest(task.model.weights) for task in given}


@asynchronous
async def test_test_images_and_held_out_sites_change_nothing_of_the_model(nats_server, tmp_path):
    tiny, results = write_splits(tmp_path / "tiny", 9, train={"dog": 3}), []
    for seed in (1, 2):
        here = write_splits(tmp_path / f"a{seed}", train=BOTH, val=BOTH)
        shutil.copytree(write_splits(tmp_path / f"t{seed}", seed, test={"cat": 3 * seed}), here, dirs_exist_ok=True)
        sites = {"a": here, "tiny": tiny, "outside": write_splits(tmp_path / f"o{seed}", 4 + seed, **ALL)}
        spec = {"train": {"rounds": 2}, "evaluation": {"heldOutSites": ["outside"]}, "monitor": {"probeImages": 1}}
        results.append(await run_on(nats_server, tmp_path / str(seed), sites, **spec))
    one, other = map(summarise, results)
    assert weights_digest(results[0].model.weights) == weights_digest(results[1].model.weights)
    assert (one["train"]["rounds"], one["monitor"]) == (other["train"]["rounds"], other["monitor"])
    assert one["train"]["rounds"][0]["sites"] == ["a", "tiny"]
    assert [(run["test"]["images"], run["external"]["images"]) for run in (one, other)] == [(3, 36), (6, 36)]
    assert [step["step"] for step in one["steps"] if "outside" in step["sites"]] == [
        "census",
        "external.pooled",
        "external",
    ]
    assert one["warnings"] == []


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [({"heldOutSites": ["olso"]}, 'Did you mean "oslo"'), ({"baselines": ["centralised"]}, "every image in one place")],
)
@asynchronous
async def test_an_evaluation_that_a_hub_cannot_make_is_refused_at_the_start(nats_server, tmp_path, evaluation, message):
    with pytest.raises(InputError, match=message):
        await run_on(
            nats_server, tmp_path, {"oslo": write_splits(tmp_path / "a", **ALL)}, train={}, evaluation=evaluation
        )


@asynchronous
async def test_personal_heads_serve_two_sites_that_name_the_same_things_the_other_way_round(nats_server, tmp_path):
    sites = {site: write_splits(tmp_path / site, ord(site), **ALL) for site in "ab"}
    for split in sites["b"].iterdir():
        for old, new in [("cat", "spare"), ("dog", "cat"), ("spare", "dog")]:
            (split / old).rename(split / new)
    train = {"rounds": 4, "localEpochs": 3, "batchSize": 4, "personalize": "head"}
    results = await run_on(nats_server, tmp_path, sites, train=train)
    assert results.evaluation.personalised.accuracy == 1
    assert results.evaluation.test.accuracy < 0.7
    assert [sorted(own) for own in results.training.personal.values()] == [
        ["head.0.bias", "head.0.weight", "head.3.bias", "head.3.weight"]
    ] * 2


@asynchronous
async def test_a_site_goes_on_from_the_layers_of_its_last_round_that_counted(nats_server, tmp_path, monkeypatch):
    scripted(monkeypatch, [9, 9, *[5] * 10])
    answer, recalled, staged = Egress.answer, [], []

    def spoilt_in_round_2(self, assignment, task, site):
        if site.name != "b" or not isinstance(task, Train):
            return answer(self, assignment, task, site)
        own, stage = site.state.recall(Personal), site.state.stage
        recalled.append(own and weights_digest(own.weights))
        site.state.stage = lambda value: (staged.append(weights_digest(value.weights)), stage(value))
        update = answer(self, assignment, task, site)
        return update.model_copy(update={"loss": np.nan}) if len(staged) == 2 else update

    monkeypatch.setattr(Egress, "answer", spoilt_in_round_2)
    monkeypatch.setattr("tests.harness.HISTORY_BYTES", 0)  # so that it keeps only what the hub names
    sites = {site: write_splits(tmp_path / site, ord(site), **ALL) for site in "ab"}
    spec = {"train": {"rounds": 5, "personalize": "batchnorm"}, "participation": {"quorum": 1}}
    results = await run_on(nats_server, tmp_path, sites, **spec)
    assert list(results.training.history.rounds[1].attendance.rejected) == ["b"]
    assert recalled == [None, staged[0], staged[0], staged[2], staged[3]]
    assert weights_digest(results.training.personal["b"]) == staged[0]  # the best round's
    assert "backbone.block1.1.running_var" in results.training.personal["b"]
    assert len(list(tmp_path.glob("state/b/*/staged/*/*"))) == 3  # the best, the last that counted, and the latest
