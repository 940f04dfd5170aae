import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.training.strategies.base import SiteState, check_installed
from fedcore.core.errors import InputError
from fedcore.models.networks import network_of
from fedcore.protocol.site import State, seeded
from tests.harness import RUN, asynchronous, experiment_of, federation
from tests.sites import model_of, site_at, train, training_arrays, write_splits

RATE = 0.02
PLAIN_SGD = {"strategy": "scaffold", "optimizer": "sgd", "momentum": 0}
RECIPE = PLAIN_SGD | {"rounds": 4, "localEpochs": 1, "batchSize": 4, "learningRate": RATE, "mixedPrecision": False}
HOLDINGS = {"a": {"cat": 8}, "b": {"dog": 4}, "c": {"cat": 2, "dog": 6}}


def plain_scaffold(start, folder, sampled, lost_in=None):
    """Algorithm 1 of the paper, with option II. It shares only the network, the images and the seeds."""
    model, card = network_of(start), start.card
    for number, sites in enumerate(sampled, 1):
        if number == 1 or number - 1 == lost_in:
            c = [torch.zeros_like(x) for x in model.parameters()]
            own = {site: copy.deepcopy(c) for site in HOLDINGS}
        if number == lost_in:
            own["a"] = [torch.zeros_like(x) for x in c]
        ends, c_now = [], copy.deepcopy(c)
        for site in sites:
            images, labels = training_arrays(site_at(folder / "state" / site / RUN), card)
            random, local = seeded(0, site, f"train.{number}.fit"), copy.deepcopy(model).train()
            torch.manual_seed(random.integers(2**63))
            for rows in (batches := random.permutation(len(labels)).reshape(-1, 4)):
                loss = cross_entropy(local(local.inputs(images[rows])), torch.tensor(labels[rows], device=local.device))
                gradients = torch.autograd.grad(loss, list(local.parameters()))
                for y, gradient, c_i, c_all in zip(local.parameters(), gradients, own[site], c_now, strict=True):
                    y.data -= RATE * (gradient + 1e-4 * y.data - c_i + c_all)
            for index, (x, y) in enumerate(zip(model.parameters(), local.parameters(), strict=True)):
                delta = (x.data - y.data) / (len(batches) * RATE) - c_now[index]
                own[site][index] += delta
                c[index] += delta / len(HOLDINGS)
            ends.append(list(local.parameters()))
        for x, *ys in zip(model.parameters(), *ends, strict=True):
            x.data.copy_(torch.stack(ys).mean(dim=0).detach())
    return {name: x.detach().cpu().numpy() for name, x in model.named_parameters()}


@pytest.mark.parametrize(
    ("fraction", "is_secure", "lost_in"),
    [(0.67, False, None), (1, True, 2)],
    ids=["sampled sites", "a secure sum, and a site that loses its state"],
)
@pytest.mark.usefixtures("smooth_networks")
@asynchronous
async def test_scaffold_over_the_bus_equals_the_papers_algorithm_though_sites_restart(
    nats_server, tmp_path, monkeypatch, fraction, is_secure, lost_in
):
    recall = State.recall

    def forgetting(self, kind):
        if kind is SiteState and self._step == f"train.{lost_in}.fit" and "a" in self._folder.parts:
            self._path(kind, self._counted[0]).unlink()
        return recall(self, kind)

    monkeypatch.setattr(State, "recall", forgetting)
    folders = {site: write_splits(tmp_path / site, ord(site), train=counts) for site, counts in HOLDINGS.items()}
    privacy = {"secureAggregation": is_secure}
    spec = experiment_of(train=RECIPE, participation={"fraction": fraction, "sites": 3}, privacy=privacy).spec
    start = model_of()
    async with federation(nats_server, tmp_path, folders) as bed:
        census = await take_census(bed.coordinator(spec), spec)
        # The first coordinator stops after two rounds, and a second one goes on from the journal with new workers.
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
            fed = bed.coordinator(spec)
            assert fed.protection.masks_updates is is_secure
            patch.setattr(type(fed), "announce", stop_before_round_3)
            await train(fed, census, start, spec.train)
        for site in folders:
            await bed.stop(site)
            await bed.start(site)
        outcome = (await train(bed.coordinator(spec), census, start, spec.train)).outcome

    sampled = [record.attendance.counted for record in outcome.history.rounds]
    assert {len(sites) for sites in sampled} == {round(3 * fraction)}
    for name, expected in plain_scaffold(start, tmp_path, sampled, lost_in).items():
        np.testing.assert_allclose(outcome.final[name], expected, atol=5e-6, err_msg=name)
    uncorrected = plain_scaffold(start, tmp_path, sampled, lost_in=3)
    assert np.abs(outcome.final["head.3.weight"] - uncorrected["head.3.weight"]).max() > 1e-3


def stop_before_round_3(fed, stage, done=0, *_):
    if done == 2:
        raise InterruptedError


@pytest.mark.parametrize(
    ("recipe", "privacy", "words"),
    [
        ({"strategy": "scaffold"}, {}, "plain SGD only"),
        (PLAIN_SGD | {"momentum": 0.9}, {}, "plain SGD only"),
        (PLAIN_SGD | {"warmupSteps": 5}, {}, "plain SGD only"),
        (PLAIN_SGD | {"personalize": "head"}, {}, "start from the global model"),
        (PLAIN_SGD | {"compression": "int8"}, {}, "spec.train.compression rounds the updates"),
        (PLAIN_SGD, {"noiseMultiplier": 1}, "needs updates without clipping or noise"),
        (PLAIN_SGD, {"noiseMultiplier": 1, "level": "site"}, "needs updates without clipping or noise"),
    ],
)
def test_scaffold_is_refused_where_its_correction_would_be_wrong(recipe, privacy, words):
    with pytest.raises(InputError, match=words):
        check_installed(experiment_of(train=recipe, privacy=privacy).spec)
