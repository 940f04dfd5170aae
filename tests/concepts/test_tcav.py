import numpy as np
import pytest
import torch
from captum.attr import LayerActivation, LayerGradientXActivation

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.segmentation.collection import Collection
from fedcore.analyses.concepts.segmentation.masks import MEAN_COLOUR, filled, isolated, of_usable_size
from fedcore.analyses.concepts.tcav.activations import Probe
from fedcore.analyses.concepts.tcav.cav import CavSums, Sensitivities, fit_cav
from fedcore.analyses.concepts.tcav.examples import floors_of, rates_of
from fedcore.core.errors import InputError
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from tests.harness import experiment_of
from tests.sites import model_of, with_one_output

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def network():
    return network_of(starting_classifier(experiment_of(model={"imageSize": 64}).spec, ["church", "zebra"]))


def test_a_cav_points_along_the_planted_direction():
    random = np.random.default_rng(0)
    assert fit_cav(random.normal(size=(200, 8)) + 4 * np.eye(8)[2], random.normal(size=(40, 8)))[2] > 0.9


def test_sites_cavs_are_averaged_by_size_and_renormalised():
    sums = CavSums(weighted=np.array([30 * np.eye(2)[0] + 40 * np.eye(2)[1], [0, 0]]))
    assert sums.averaged().tolist() == [[0.6, 0.8], [0, 0]]


def test_the_score_counts_gradients_on_the_cavs_side():
    found = Sensitivities.zero(2)
    found.count(np.array([[3.0, 4], [-1, 0], [0, 0], [5, 0]]), np.eye(2), np.array([True, False]))
    assert (found.images.tolist(), found.positive.tolist()) == ([4, 0], [2, 0])
    assert found.cosine == pytest.approx([0.6 - 1 + 0 + 1, 0])


@pytest.mark.parametrize("layer", ["layer3", "bn1"])  # an in-place ReLU follows bn1
def test_activations_and_gradients_equal_captums(network, layer):
    twin = network_of(starting_classifier(experiment_of(model={"imageSize": 64}).spec, ["church", "zebra"]))
    twin.backbone.act1.inplace = False
    inputs, module = twin.inputs(IMAGES), twin.backbone.get_submodule(layer)
    activations = LayerActivation(twin, module).attribute(inputs)
    gradients = LayerGradientXActivation(twin, module, multiply_by_inputs=False).attribute(inputs, target=340)
    probe = Probe(network, layer)
    for ours, theirs in [(probe.activations(IMAGES), activations), (probe.gradients(IMAGES, 340), gradients)]:
        torch.testing.assert_close(torch.tensor(ours).float(), theirs.mean(dim=(2, 3)).cpu(), rtol=1e-3, atol=1e-6)
    assert not any(module._forward_hooks for module in network.modules())


def test_a_layer_before_only_pooling_and_one_linear_layer_is_recognised(network):
    assert [Probe(network, layer).has_linear_head() for layer in ("layer3", "layer4")] == [False, True]


def test_under_a_sigmoid_the_first_classs_gradient_is_the_seconds_negated():
    model = model_of("resnet18", imageSize=64)
    single = Probe(network_of(with_one_output(model)), "layer2")
    expected = Probe(network_of(model), "layer2").gradients(IMAGES, 1)
    np.testing.assert_allclose([-single.gradients(IMAGES, 0), single.gradients(IMAGES, 1)], [expected] * 2, atol=1e-7)
    assert not single.has_linear_head()


def test_2000_images_pass_an_early_layer_in_small_batches(network):
    sizes = []
    with network.backbone.conv1.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        assert Probe(network, "conv1").activations(np.zeros((2000, 64, 64, 3), np.uint8)).shape == (2000, 64)
    assert max(sizes) * 64**2 <= 16 * 224**2


def test_a_misspelt_layer_gets_the_nearest(network):
    with pytest.raises(InputError, match='Did you mean "layer3"'):
        Probe(network, "Layer_3")


def test_curation_keeps_the_nearest_members_of_the_right_class():
    centres = Centres(centroids=np.array([[1.0, 0], [0, 1], [1, 0]]), classes=np.array([0, 0, 1]))
    angles = np.radians([30, 10, 20, 80, 0, 0])
    embeddings, classes = np.stack([np.cos(angles), np.sin(angles)], axis=1), np.array([0, 0, 0, 0, 1, 2])
    rows = np.arange(6)
    segments = Collection(None, None, [], rows, rows, rows, classes, rows, 0 * rows, embeddings, embeddings)
    assert [rows.tolist() for rows in segments.members(centres, 2)] == [[1, 2], [3], [4]]


@pytest.mark.parametrize(
    ("same_class", "other_class", "expected"), [(20, 20, (5, 5)), (2, 20, (2, 8)), (20, 0, (10, 0))]
)
def test_negatives_are_half_of_the_same_class_where_there_are_enough(same_class, other_class, expected):
    [rates] = rates_of(np.array([[10, same_class, other_class]]), min_negatives=4)
    assert rates * [same_class, other_class] == pytest.approx(expected)


def test_the_floor_is_the_highest_bin_that_leaves_enough():
    assert floors_of(np.array([[9, 1, 2, 1], [9, 0, 0, 3], [0, 1, 1, 0]]), wanted=3).tolist() == [2, 3, 0]


def test_a_segment_is_shown_cropped_on_the_mean_colour_or_whole_on_black():
    image, mask = np.full((4, 4, 3), 7, np.uint8), np.zeros((4, 4), bool)
    mask[1, 1] = mask[2, 2] = True
    assert isolated(image, mask, "crop").tolist() == [[[7] * 3, MEAN_COLOUR.tolist()], [MEAN_COLOUR.tolist(), [7] * 3]]
    assert isolated(image, mask, "black")[..., 0].tolist() == (7 * mask).tolist()


def test_a_filled_stamp_leaves_no_outline_and_changes_nothing_far_from_it():
    ramp = np.broadcast_to(np.linspace(20, 120, 61).astype(np.uint8)[None, :, None], (45, 61, 3))
    stamped, mask = ramp.copy(), np.zeros((45, 61), bool)
    stamped[9:21, 29:41], mask[10:20, 30:40] = 255, True  # the mask misses its edge
    errors = np.abs(filled(stamped, mask).astype(int) - ramp)
    assert (errors.max() <= 8, errors[25:].max()) == (True, 0)
    assert (filled(stamped, np.ones_like(mask)) == MEAN_COLOUR).all()


def test_neither_a_speck_nor_the_whole_image_is_a_segment():
    masks = np.arange(400).reshape(20, 20) < np.array([1, 100, 384])[:, None, None]
    assert of_usable_size(masks).sum(axis=(1, 2)).tolist() == [100]
