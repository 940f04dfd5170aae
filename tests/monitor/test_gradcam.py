import numpy as np
import pytest
import torch
from captum.attr import LayerGradCam
from PIL import Image
from skimage import data
from torch import nn

from fedcore.analyses.attribution.base import Saliency, saliency_maps
from fedcore.analyses.attribution.deletion import deletion
from fedcore.analyses.attribution.tasks import overlaid
from fedcore.models.layers import last_feature_map, layer_named
from fedcore.models.networks import network_of
from fedcore.spec.experiment import MonitorSpec
from fedcore.spec.model import BUILT_IN
from tests.sites import model_of

LAYERS = {
    "small_cnn": "block3",
    "custom_cnn": "block4",
    "resnet18": "layer4",
    "resnet50": "layer4",
    "densenet121": "features",
    "efficientnet_b3": "bn2",
    "efficientnet_b3_rca": "neck.attention",
    "mobilenetv3_large": "blocks",
    "shufflenet_v2": "conv5",
    "hvr18": "layer4",
    "inception_v3": "Mixed_7c",
}


def prepared(name, size):
    """Random weights need statistics of their own to give sane numbers."""
    network = network_of(model_of(name, "abc", imageSize=size))
    images = np.stack([network.card.framing(photo) for photo in (data.cat(), data.coffee())])
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1
    network.logits(images)
    return network.eval(), images


def ours(network, images):
    return saliency_maps(network, images, MonitorSpec())


def assert_equals_captum(found, network, layer, images):
    inputs = network.inputs(images).requires_grad_()
    labels = network(inputs).argmax(dim=1)
    expected = LayerGradCam(network, layer).attribute(inputs, labels)[:, 0].detach().cpu().numpy()
    assert found.labels.tolist() == labels.tolist()
    assert found.maps.shape[1] > 2
    for one, other in zip(found.maps, expected, strict=True):
        assert np.corrcoef(one.ravel(), other.ravel())[0, 1] > 0.99999
        np.testing.assert_allclose(one, other, atol=1e-3 * np.abs(other).max())


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_backbones_map_equals_captums(name):
    network, images = prepared(name, 139 if name == "inception_v3" else 96)
    assert last_feature_map(network) == LAYERS[name]
    assert_equals_captum(ours(network, images), network, layer_named(network, LAYERS[name], "layer"), images)


def test_a_layer_before_an_in_place_relu_gives_the_map_of_its_out_of_place_twin(monkeypatch):
    network, images = prepared("torchvision:densenet121", 96)
    found = ours(network, images)
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x, inplace=False: x.relu())
    assert_equals_captum(found, network, network.backbone.features.norm5, images)


class AsImage(nn.Module):
    """Shows Captum a ViT's patch tokens as an image."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.tap = norm, nn.Identity()

    def forward(self, tokens):
        tokens = self.norm(tokens)
        image = self.tap(tokens[:, 1:].transpose(1, 2).unflatten(2, (4, 4)))
        return torch.cat([tokens[:, :1], image.flatten(2).transpose(1, 2)], dim=1)


def test_a_vit_is_explained_at_its_last_blocks_first_norm():
    network, images = prepared("timm:vit_tiny_patch16_224", 64)
    found, block = ours(network, images), network.backbone.blocks[-1]
    block.norm1 = AsImage(block.norm1)
    assert_equals_captum(found, network, block.norm1.tap, images)


@torch.no_grad()
def naive_area(network, image, label, order, cells_at_once):
    """One pixel and one forward pass at a time."""
    pixels, size = image / 255, len(image)
    shares, probabilities = [], []
    for gone in range(0, 17, cells_at_once):
        painted = 0
        for y in range(size):
            for x in range(size):
                if 4 * (y * 4 // size) + x * 4 // size in order[:gone]:
                    pixels[y, x], painted = network.card.mean, painted + 1
        inputs = torch.tensor((pixels - network.card.mean) / network.card.std).float().permute(2, 0, 1)
        shares.append(painted / size**2)
        probabilities.append(network(inputs[None].to(network.device)).softmax(dim=1)[0, label].item())
    return sum(
        (shares[i + 1] - shares[i]) * (probabilities[i] + probabilities[i + 1]) / 2 for i in range(len(shares) - 1)
    )


@pytest.mark.parametrize(("steps", "cells_at_once"), [(4, 4), (16, 1), (100, 1)])
def test_deletion_equals_a_naive_loop_where_cells_differ_in_size(steps, cells_at_once):
    network, images = prepared("small_cnn", 30)
    network.head[3].weight.data *= 8
    found = ours(network, images)
    scores = deletion(network, images, found, steps, ["a1", "b2"])
    for index, seed in enumerate([0xA1, 0xB2]):
        salient_first = sorted(range(16), key=lambda cell: -found.maps[index].ravel()[cell])
        area, at_random = (
            naive_area(network, images[index], found.labels[index], order, cells_at_once)
            for order in (salient_first, list(np.random.default_rng(seed).permutation(16)))
        )
        assert (scores.area[index], scores.faithfulness[index]) == pytest.approx((area, at_random - area), abs=1e-5)
    assert np.abs(scores.faithfulness).max() > 0.005


def test_a_pretrained_models_order_beats_a_random_one_and_its_reverse_loses(real_data):
    from fedcore.models.factory import starting_classifier
    from tests.harness import experiment_of

    classes = ["church", "english_springer", "garbage_truck", "golf_ball", "parachute"]
    network = network_of(starting_classifier(experiment_of(model={"imageSize": 128}).spec, classes))
    files = [sorted((real_data / "imagenet-nette5" / name).iterdir())[0] for name in classes]
    images = np.stack([network.card.framing(np.asarray(Image.open(file).convert("RGB"))) for file in files])
    found = ours(network, images)
    reverse = Saliency(found.probabilities, found.labels, -found.maps)
    right, wrong = (deletion(network, images, maps, 4, "12345").faithfulness.mean() for maps in (found, reverse))
    assert right > 0.05
    assert wrong < 0


def test_a_heatmap_lies_over_the_part_that_the_model_saw():
    saliency = np.zeros((4, 4))
    saliency[0, 3] = 1
    shown = np.asarray(overlaid(np.full((40, 80, 3), 90, np.uint8), saliency, (20, 0, 60, 40)), int)
    y, x = np.unravel_index(shown.sum(axis=2).argmax(), (40, 80))
    assert (y // 10, (x - 20) // 10) == (0, 3)
    assert [shown[35, x].tolist() for x in (5, 25)] == [[30] * 3, [90] * 3]
