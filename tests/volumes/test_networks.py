from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedcore.analyses.attribution.captum_methods import Occlusion
from fedcore.analyses.augmentation import augmented
from fedcore.analyses.census.geometry import Rasters, agree_on_resampling
from fedcore.core.errors import InputError
from fedcore.data.dataset import freeze
from fedcore.data.raster import Raster
from fedcore.data.resampling import Resample
from fedcore.data.scanning import scan
from fedcore.models import acs
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.models.segmenting import logits_on_grid
from fedcore.spec.model import ModelSpec
from fedcore.spec.train import Augmentation
from tests.harness import experiment_of
from tests.sites import site_at, train_task
from tests.volumes.scans import write_balls

VOLUMES = Resample(shape=(32, 32, 32), channels=1, spacing=(1, 1, 1))


def network_for(name, resampling, task="segmentation"):
    spec = experiment_of(task=task, model={"name": name, "pretrained": False}, train={}).spec
    return network_of(starting_classifier(spec, ["a", "b"], resampling=resampling))


def test_a_lifted_convolution_is_the_flat_one_on_each_plane():
    layer, volumes = nn.Conv2d(2, 6, 3, padding=1), torch.randn(1, 2, 5, 6, 7)
    planes = [torch.stack([layer(plane) for plane in volumes.unbind(axis)], axis) for axis in (2, 3, 4)]
    acs.lift(network := nn.Sequential(layer))
    expected = torch.cat([maps[:, 2 * third : 2 * third + 2] for third, maps in enumerate(planes)], dim=1)
    torch.testing.assert_close(network(volumes), expected)


@pytest.mark.parametrize("name", ["small_cnn", "custom_cnn", "resnet18"])
def test_the_networks_that_the_manual_names_segment_volumes(name):
    network = network_for(name, VOLUMES)
    assert network.logits(network.card.blank(1)).shape == (1, 3, 32, 32, 32)


def test_occlusion_of_a_volume_is_the_fall_of_its_score_without_each_cell():
    network = network_for("small_cnn", VOLUMES.model_copy(update={"shape": (8, 12, 16)}), "multiclass")
    inputs = network.inputs(np.random.default_rng(0).integers(0, 256, (1, 8, 12, 16, 1), np.uint8))
    (without := inputs.clone())[..., 2:4, 6:9, 12:16] = 0
    batch = SimpleNamespace(network=network, inputs=inputs, labels=None, score=lambda given, _: network(given)[:, 0])
    maps = Occlusion().maps(batch)
    assert maps.shape == (1, 4, 4, 4)
    assert maps[0, 1, 2, 3].item() == pytest.approx((network(inputs) - network(without))[0, 0].item(), rel=0.01)


def test_a_network_that_cannot_be_lifted_is_refused():
    with pytest.raises(InputError, match="ResNets and the plain CNNs can"):
        network_for("mobilenetv3_large", VOLUMES, "multiclass")


@pytest.mark.parametrize("grid", [(70, 45), (20, 50), (32, 32), (9, 11)])
def test_windows_put_each_pixels_logits_in_its_place(grid, monkeypatch):
    """A network that looks at single pixels gives the same answer, however the image is cut."""
    network, layer = network_for("small_cnn", Resample(shape=(32, 32), resize=grid)), nn.Conv2d(3, 3, 1)
    monkeypatch.setattr(network, "forward", layer.forward)
    image = np.random.default_rng(0).integers(0, 256, (*grid, 3), np.uint8)
    torch.testing.assert_close(logits_on_grid(network, image), layer(network.inputs(image[None]))[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's 16 bits are sound")
def test_volumes_train_in_float32_on_a_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCORE_PRECISION", "bfloat16")
    freeze(scan(write_balls(tmp_path, 4, (16, 16, 16))), tmp_path)
    spec = experiment_of(task="segmentation", model={"name": "small_cnn"}, train={}).spec
    model = starting_classifier(spec, ["1"], resampling=VOLUMES.model_copy(update={"shape": (16, 16, 16)}))
    np.testing.assert_equal(
        *(train_task(model, mixedPrecision=on).run(site_at(tmp_path)).change for on in (True, False))
    )


def test_a_volume_keeps_its_size_in_millimetres():
    values = np.zeros((40, 40, 10, 1), np.float32)
    values[10:30, 10:30, 2:7] = 1  # 10 × 10 × 10 mm
    found = VOLUMES.on_grid(Raster(values, np.diag([0.5, 0.5, 2, 1])))
    assert (found.shape, (found > 127).sum()) == ((20, 20, 20, 1), pytest.approx(1000, rel=0.05))


def test_a_small_bright_lesion_stays_brighter_than_the_brightest_tissue():
    values = np.random.default_rng(0).normal(100, 10, (32, 32, 32, 1))
    values[9:11, 9:11, 9:11] = 250
    pixels = torch.tensor(VOLUMES.on_grid(Raster(values, np.eye(4)))).float().movedim(-1, 0)[None] / 255
    still = Augmentation(crop=1, rotation=0, shift=0)
    for found in (pixels, augmented(pixels, VOLUMES.shape, still, False, np.random.default_rng(0))[0]):
        assert (found > found.max() / 2).sum() == 8


def test_a_segmenter_keeps_the_sites_spacing_and_a_classifier_sees_a_whole_volume():
    spacings = {"a": (0.8, 0.8, 2), "b": (1, 1, 3), "c": (1, 1, 5)}
    held = {site: Rasters(axes=3, channels=1, spacing=own, extent=(240, 240, 120)) for site, own in spacings.items()}
    segmenter, classifier = (agree_on_resampling(held, ModelSpec(), segments) for segments in (True, False))
    assert (segmenter.spacing, segmenter.shape) == ((1, 1, 3), (96, 96, 48))
    assert (np.multiply(classifier.shape, classifier.spacing) >= (240, 240, 120)).all()


def test_sites_with_different_kinds_of_input_are_told_so():
    with pytest.raises(InputError, match="a has volumes, and b images"):
        agree_on_resampling({"a": Rasters(axes=3, channels=1), "b": None}, ModelSpec(), True)


@pytest.mark.parametrize("section", ["monitor", "concepts", "shortcuts", "labelErrors"])
def test_an_analysis_that_does_not_fit_masks_is_refused_when_the_experiment_is_read(section):
    with pytest.raises(ValueError, match="does not apply to the task segmentation"):
        experiment_of(task="segmentation", train={}, **{section: {}})
