import numpy as np
import pytest
import torch
from torch import nn

from fedcore.analyses.attribution import base, captum_methods
from fedcore.analyses.attribution.base import Attribution, checked_layer, saliency_maps
from fedcore.analyses.attribution.deletion import deletion
from fedcore.analyses.attribution.explain import explain
from fedcore.analyses.attribution.tasks import Probe, probe_of
from fedcore.analyses.attribution.workflow import Monitor
from fedcore.core.errors import InputError
from fedcore.core.values import as_sent
from fedcore.models.inputs import Input
from fedcore.models.networks import Network, network_of
from fedcore.spec.experiment import MonitorSpec
from tests.harness import asynchronous
from tests.sites import model_of, site_with

SIZE = 28  # 8 does not divide it, so the cells differ in size
EDGES = [0, 4, 7, 11, 14, 18, 21, 25, 28]  # ceil(n * 28 / 8)
IMAGES = np.random.default_rng(0).integers(0, 256, (3, SIZE, SIZE, 3), np.uint8)


def network_with(*layers):
    network = network_of(model_of(classes="abc", imageSize=SIZE))
    network.backbone, network.head = nn.Sequential(nn.Flatten(), *layers).to(network.device), nn.Identity()
    return network


@pytest.mark.parametrize("label", [None, 1])
@pytest.mark.parametrize("method", ["integrated-gradients", "occlusion"])
def test_a_linear_models_map_is_weight_times_input_summed_over_each_cell(method, label):
    torch.manual_seed(0)
    network = network_with(linear := nn.Linear(3 * SIZE**2, 3))
    found = saliency_maps(network, IMAGES, MonitorSpec(method=method), label)

    inputs = ((IMAGES / 255 - network.card.mean) / network.card.std).transpose(0, 3, 1, 2)
    weights = linear.weight.detach().cpu().numpy().reshape(3, 3, SIZE, SIZE)
    labels = network.logits(IMAGES).argmax(axis=1) if label is None else [label] * 3
    products = (weights[labels] * inputs).sum(axis=1)
    expected = np.add.reduceat(np.add.reduceat(products, EDGES[:-1], axis=1), EDGES[:-1], axis=2)
    assert found.labels.tolist() == list(labels)
    np.testing.assert_allclose(found.maps, expected, atol=1e-5)


def test_integrated_gradients_add_up_to_the_score_less_a_blank_images():
    torch.manual_seed(0)
    network = network_with(nn.Linear(3 * SIZE**2, 8), nn.Tanh(), nn.Linear(8, 3))
    maps = saliency_maps(network, IMAGES, MonitorSpec(method="integrated-gradients"), 2).maps
    blank = network(torch.zeros(1, 3, SIZE, SIZE, device=network.device))[0, 2].item()
    assert maps.sum(axis=(1, 2)) == pytest.approx(network.logits(IMAGES)[:, 2] - blank, abs=1e-4)


class InProcess:
    async def compute_with_torch(self, key, kind, function, *arguments):
        return function(*arguments)


@asynchronous
async def test_the_monitors_task_scores_the_chosen_methods_maps(tmp_path):
    site, model = site_with(tmp_path, val={"cat": 1, "dog": 1}), model_of(imageSize=SIZE)
    spec = MonitorSpec(method="occlusion", probe_images=2, deletion_steps=4)
    monitor = await Monitor.prepared(InProcess(), model, spec)
    sums = monitor._probe(model, 1).run(site)

    network, examples = network_of(model), probe_of(site, model.card, 2)
    images = np.stack([model.card.framing(site.data.image(example)) for example in examples])
    ours, grad_cams = (
        deletion(network, images, saliency_maps(network, images, one), 4, [e.digest for e in examples]).area.sum()
        for one in (spec, MonitorSpec())
    )
    assert (monitor.layer, sums.images) == ("", 2)
    assert sums.area == ours != grad_cams


def test_explain_uses_the_runs_method():
    spec = MonitorSpec(method="integrated-gradients")
    [found] = explain(model_of(imageSize=SIZE), [Input("a", "a1", IMAGES[0])], spec, None)
    assert found.saliency.shape == (8, 8)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (MonitorSpec(method="oclusion"), 'offers "oclusion".*"occlusion"'),
        (MonitorSpec(method="occlusion", layer="block3"), "spec.monitor.layer does not apply"),
    ],
)
def test_a_spec_that_cannot_work_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        checked_layer(network_with(), spec)


@pytest.mark.parametrize("method", [None, "integrated-gradients"])
@asynchronous
async def test_a_model_that_switches_gradients_off_is_refused_before_training(monkeypatch, method):
    monkeypatch.setattr(Network, "forward", torch.no_grad()(Network.forward))
    with pytest.raises(InputError, match="no_grad"):
        await Monitor.prepared(InProcess(), model_of(imageSize=SIZE), MonitorSpec(method=method))


def test_without_captum_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setattr(captum_methods, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"fedcore-xai\[captum\]"):
        captum_methods.Occlusion()


def test_maps_that_are_not_square_grids_are_refused(monkeypatch):
    class PerChannel(Attribution):
        def maps(self, batch):
            return batch.inputs

    monkeypatch.setattr(base, "attribution_named", lambda name: PerChannel())
    with pytest.raises(InputError, match=r"must be \(images, side, side\)"):
        saliency_maps(network_with(nn.Linear(3 * SIZE**2, 3)), IMAGES, MonitorSpec())


def test_the_default_method_adds_no_field_to_what_is_sent():
    probe = Probe(model=model_of(), layer="block3", images=2, steps=2, round=1)
    assert "method" not in as_sent(probe) | as_sent(MonitorSpec())
