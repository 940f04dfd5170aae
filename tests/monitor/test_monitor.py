import gc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedcore.analyses.attribution.faithfulness import RoundFaithfulness, correlation_with, worst_divergence
from fedcore.analyses.attribution.tasks import Probe, ProbeSums, drift_between, probe_of
from fedcore.analyses.attribution.workflow import Monitor, MonitorState
from fedcore.bus.codec import pack
from fedcore.data.dataset import freeze
from fedcore.data.manifest import Example, Manifest
from fedcore.models import networks
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline.conduct import conduct
from fedcore.protocol.sums import added
from fedcore.runs.summary import summarise
from fedcore.spec.experiment import MonitorSpec
from tests.harness import asynchronous, experiment_of, federation
from tests.sites import model_of, site_at, site_with, write_splits

BOTH = {"cat": 4, "dog": 4}


def sums(*faithfulness):
    return ProbeSums.of(np.full(len(faithfulness), 0.5), np.array(faithfulness), np.empty(0))


def reading_of(number, accuracy, by_site):
    return RoundFaithfulness.of(number, accuracy, added(sums(), by_site.values()), by_site)


def readings(accuracies, means, spread=0.02):
    pairs = enumerate(zip(accuracies, means, strict=True), 1)
    return [reading_of(n, accuracy, {"a": sums(*[mean - spread, mean + spread] * 8)}) for n, (accuracy, mean) in pairs]


def test_summed_figures_are_those_of_the_pooled_images():
    reading = reading_of(1, None, {"a": sums(0.1), "b": sums(0.2, 0.6, -0.3)})
    assert reading.faithfulness == pytest.approx((np.mean(pooled := [0.1, 0.2, 0.6, -0.3]), np.std(pooled)))
    assert reading.sites["b"].faithfulness == pytest.approx(0.5 / 3)


def test_drift_is_one_less_the_correlation():
    before, after = np.random.default_rng(0).normal(size=(2, 3, 4, 4))
    after[1], after[2] = 3 * before[1] + 1, 7
    expected = [1 - np.corrcoef(before[0].ravel(), after[0].ravel())[0, 1], 0, 1]
    assert drift_between(before, after) == pytest.approx(expected)


def test_a_warning_needs_accuracy_to_rise_and_faithfulness_to_fall_by_more_than_its_noise():
    rising, falling = [0.6] * 3 + [0.8] * 6, [0.4] * 3 + [0.2] * 3 + [0.4] * 3
    message = worst_divergence(readings(rising, falling)).message
    assert "rounds 1–3 to 4–6, accuracy rose from 60.0% to 80.0% while faithfulness fell from 0.40 to 0.20" in message
    assert worst_divergence(readings(rising[::-1], falling)) is None
    assert worst_divergence(readings(rising, sorted(falling))) is None
    assert worst_divergence(readings(rising, falling, spread=0.4)) is None


def test_the_correlation_with_f1_is_pearsons_and_absent_when_nothing_moves():
    means, scores = [0.1, 0.3, 0.2, 0.5], [0.5, 0.7, 0.9, 0.8]
    found = readings(scores, means)
    assert correlation_with(found, dict(enumerate(scores, 1))) == pytest.approx(np.corrcoef(means, scores)[0, 1])
    assert correlation_with(found, dict.fromkeys(range(5), 1.0)) is None


def test_a_probe_takes_validation_images_of_every_class_in_turn(tmp_path):
    probe = probe_of(site_with(tmp_path, train=BOTH, val={"cat": 9, "dog": 2}, test=BOTH), model_of().card, 6)
    assert Counter((example.split, example.label) for example in probe) == {("val", "cat"): 4, ("val", "dog"): 2}


def test_a_probe_is_raised_to_enough_patients(tmp_path):
    examples = [Example("f", None, "cat", str(n), "val", 0, patient) for n, patient in enumerate("aaaabacdef")]
    freeze(Manifest(origins=[], examples=examples), tmp_path)
    assert probe_of(replace(site_at(tmp_path), least_patients=3), model_of().card, 4) == examples[:7]


def test_a_hundred_probes_send_only_numbers_and_leave_no_hook_and_no_tensor(tmp_path, monkeypatch):
    def tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    site, model = site_with(tmp_path, val={"cat": 1, "dog": 1}), model_of()
    network = networks.network_of(model)
    monkeypatch.setattr(networks, "network_of", lambda _: network)
    probe, before = Probe(model=model, layer="block3", images=2, steps=2, round=1), tensors()
    [reply] = {pack(probe.run(site)) for _ in range(100)}
    assert len(reply) < 150
    assert tensors() <= before
    assert not any(module._forward_hooks for module in network.modules())


@asynchronous
async def test_a_monitored_run_trains_as_an_unmonitored_one_and_pictures_follow_the_policy(nats_server, tmp_path):
    folders = {site: write_splits(tmp_path / site, ord(site), train=BOTH, val=BOTH) for site in "ab"}
    results = []
    for monitor in ({}, {"monitor": {"probeImages": 3}}):
        experiment = experiment_of(model={"name": "small_cnn"}, train={"rounds": 3}, **monitor).for_sites(2)
        async with federation(nats_server, tmp_path / str(len(monitor)), folders, started=["a"]) as bed:
            await bed.start("b", thumbnails=False)
            results.append(await conduct(bed.coordinator(experiment.spec), experiment))
    assert len({weights_digest(result.training.final) for result in results}) == 1
    monitor = summarise(results[1])["monitor"]
    assert [(reading["round"], reading["images"]) for reading in monitor["rounds"]] == [(1, 6), (2, 6), (3, 6)]
    assert [reading["bySite"]["b"]["drift"] is None for reading in monitor["rounds"]] == [True, False, False]
    assert [(probe["site"], len(probe["heatmaps"])) for probe in monitor["probes"]] == [("a", 3)] * 3


@asynchronous
async def test_faithfulness_can_choose_the_checkpoint_and_the_sites(nats_server, tmp_path, monkeypatch):
    def probe(self, site) -> ProbeSums:
        return sums((0.9 if self.round == 2 else 0) + (0.1 if site.name == "c" else -0.1))

    monkeypatch.setattr(Probe, "run", probe)
    folders = {site: write_splits(tmp_path / site, ord(site), train=BOTH, val=BOTH) for site in "abc"}
    experiment = experiment_of(
        model={"name": "small_cnn"},
        train={"rounds": 6, "localEpochs": 1},
        participation={"sites": 3, "fraction": 0.3},
        monitor={"checkpointWeight": 5, "siteWeight": 200},
    )
    async with federation(nats_server, tmp_path, folders) as bed:
        training = (await conduct(bed.coordinator(experiment.spec), experiment)).training

        monitor = Monitor(MonitorSpec(site_weight=10), "block3")
        seen = MonitorState(readings=[reading_of(1, None, {"a": sums(0.0), "b": sums(0.1), "c": sums(0.2)})])
        fed, preferences = bed.coordinator(fraction=0.3), monitor.preferences(seen)
        drawn = Counter(fed.within(str(n)).sampled(preferences).sites[0] for n in range(2000))
    assert training.best_round == 2
    assert [record.attendance.counted for record in training.history.rounds[1:]] == [["c"]] * 5
    assert [drawn[site] / 2000 for site in "abc"] == pytest.approx(
        np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum(), abs=0.03
    )
