"""Models that were trained, or are to be used, without fedcore."""

import hashlib
import json
import os

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from skimage import data
from torch import nn
from torchvision import models, transforms

from fedcore.analyses.attribution.base import saliency_maps
from fedcore.analyses.training.update import averaged
from fedcore.core.errors import InputError
from fedcore.models.checkpoint_files import upload_for
from fedcore.models.classifier import Classifier
from fedcore.models.factory import starting_classifier
from fedcore.models.layers import stage_before_last
from fedcore.models.networks import network_of
from fedcore.runs.export import export
from fedcore.spec.experiment import MonitorSpec
from tests import plugins
from tests.harness import experiment_of
from tests.sites import model_of, site_with, train_task
from tests.web import serving

CLASSES = ["a", "b", "c"]
USUAL = [
    transforms.Resize((48, 48)),
    transforms.ToTensor(),
    transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


@pytest.fixture(autouse=True)
def _plugins(tmp_path, monkeypatch):
    plugins.install(tmp_path / "packages", monkeypatch)
    torch.manual_seed(0)


def changed(model, **parts):
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def adopt(folder, classes=CLASSES, **model):
    experiment = experiment_of(model={"weights": "theirs", "imageSize": 48, **model})
    return starting_classifier(experiment.spec, classes, upload_for(experiment, folder, print))


def wrapped(state, path):
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in state.items()}}, path)


def as_flower_averages(state, path):
    save_file({name: t.double().reshape(1) if t.ndim == 0 else t.contiguous() for name, t in state.items()}, path)


CASES = {
    "torchvision's resnet, cropped": (
        lambda: models.resnet18(num_classes=3),
        wrapped,
        [
            transforms.Resize(55, Image.BICUBIC),
            transforms.CenterCrop(48),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.25),
        ],
        {"preprocessing": {"resize": 55, "interpolation": "bicubic", "mean": 0.5, "std": 0.25}},
    ),
    "its own head": (
        lambda: changed(
            models.resnet18(),
            fc=nn.Sequential(nn.Linear(512, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Dropout(), nn.Linear(9, 3)),
        ),
        as_flower_averages,
        USUAL,
        {"head": ["linear", "batchnorm", "gelu", "dropout", "linear"]},
    ),
    "a whole classifier replaced": (
        lambda: changed(models.mobilenet_v3_small(), classifier=nn.Sequential(nn.Dropout(), nn.Linear(576, 3))),
        torch.save,
        USUAL,
        {"name": "torchvision:mobilenet_v3_small", "head": ["dropout", "linear"]},
    ),
    "grey images": (
        lambda: timm.create_model("test_resnet", num_classes=3, in_chans=1),
        save_file,
        [transforms.Grayscale(), transforms.Resize((60, 50)), transforms.CenterCrop(48), transforms.ToTensor()],
        {"name": "timm:test_resnet", "preprocessing": {"channels": 1, "resize": [60, 50], "mean": 0, "std": 1}},
    ),
    "a plugin": (
        lambda: plugins.Net(3),
        torch.save,
        [transforms.Resize((32, 32)), *USUAL[1:]],
        {"name": "plugin:net", "imageSize": 32},
    ),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_model_from_elsewhere_gives_the_originals_logits(tmp_path, case):
    build, save, steps, spec = CASES[case]
    original, photos = build(), [data.cat(), data.astronaut()]
    inputs = torch.stack([transforms.Compose(steps)(Image.fromarray(photo)) for photo in photos])
    for module in original.modules():
        module.momentum = 1
    original(torch.cat([inputs, inputs.flip(2)]))  # so that its statistics are its own
    save(original.eval().state_dict(), tmp_path / "theirs")
    adopt(tmp_path, **spec).save(tmp_path / "ours")
    model, expected = Classifier.load(tmp_path / "ours"), original(inputs)
    logits = network_of(model).logits(np.stack([model.card.framing(photo) for photo in photos]))
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert (expected[0] - expected[1]).abs().max() > 1e-2


def test_a_single_output_is_a_sigmoid_and_both_its_classes_have_a_map(tmp_path):
    torch.save((original := plugins.Net(1)).state_dict(), tmp_path / "theirs")
    network = network_of(
        adopt(tmp_path, ["ill", "well"], name="plugin:net", imageSize=32, outputs={"ill": 1, "well": 0})
    )
    framed = network.card.framing(data.cat())[None]
    ill, well = (saliency_maps(network, framed, MonitorSpec(), label) for label in (0, 1))
    assert ill.probabilities[0, 0] == pytest.approx(original(network.inputs(framed).cpu()).sigmoid().item())
    assert ill.maps.any()
    np.testing.assert_allclose(ill.maps, -well.maps)


@pytest.mark.parametrize(
    ("classes", "outputs"), [(["2", "10", "x"], [1, 0, 2]), (list(map(str, range(11))), list(range(11)))]
)
def test_classes_are_in_imagefolders_order_unless_they_are_the_outputs_numbers(tmp_path, classes, outputs):
    torch.save(plugins.Net(len(classes)).state_dict(), tmp_path / "theirs")
    assert adopt(tmp_path, classes, name="plugin:net", imageSize=32).card.outputs == outputs


def test_an_earlier_runs_model_brings_its_own_classes(tmp_path):
    model_of(classes=["c", "x", "a", "b"]).save(tmp_path / "theirs")
    assert adopt(tmp_path, name="small_cnn", imageSize=32).card.outputs == [2, 3, 0]
    with pytest.raises(InputError, match='Write "name: small_cnn" and "imageSize: 32"'):
        adopt(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def net(outputs=3, **tensors):
    return plugins.Net(outputs).state_dict() | tensors


@pytest.mark.parametrize(
    ("content", "spec", "message"),
    [
        (lambda here: {"w": Trap(here / "sprung")}, {}, "never unpickled"),
        (lambda here: plugins.Net(3), {}, r"never unpickled. Save the weights with torch.save\(model.state_dict"),
        (lambda here: [1, 2], {}, "holds no named tensors"),
        (lambda here: net(), {"weights": "absent"}, "absent is not a file"),
        (lambda here: net(), {"name": "timm:test_resnet"}, "does not fit timm:test_resnet: it lacks"),
        (lambda here: net(extra=torch.ones(1)), {}, "it also has extra"),
        (lambda here: net(**{"fc1.bias": torch.full([32], torch.nan)}), {}, "NaN or infinity in fc1.bias"),
        (lambda here: net(5), {}, "has 5 outputs and the data has 3 classes"),
        (lambda here: net(), {"imageSize": 40}, "does not turn images of 40 px into 3 logits"),
        (lambda here: net(), {"head": ["linear", "relu"]}, "spec.model.head does not fit the file"),
        (
            lambda here: net(),
            {"name": "plugin:nett"},
            'offers "nett" under the entry point "fedcore.models".*Did you mean "net"',
        ),
        (lambda here: net(), {"name": "plugin:broken"}, "must take the number of outputs"),
        (lambda here: net(), {"name": "timm:resnett18"}, 'Did you mean "resnet18"'),
        (
            lambda here: CASES["its own head"][0]().state_dict(),
            {"name": "resnet18", "imageSize": 48},
            "List its head's layers",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_the_cause(tmp_path, content, spec, message):
    torch.save(content(tmp_path), tmp_path / "theirs")
    with pytest.raises(InputError, match=message):
        adopt(tmp_path, **{"name": "plugin:net", "imageSize": 32} | spec)
    assert not (tmp_path / "sprung").exists()


def test_a_model_file_cannot_make_timm_fetch_anything(tmp_path):
    model = model_of()
    model.model_copy(update={"card": model.card.model_copy(update={"architecture": "timm:hf-hub:a/b"})}).save(
        tmp_path / "m"
    )
    with pytest.raises(InputError, match="by another program"):
        Classifier.load(tmp_path / "m")


@pytest.mark.parametrize(("freeze", "changing"), [(False, 8), (True, 2)])
def test_a_plugin_trains_with_its_own_head(tmp_path, freeze, changing):
    model = model_of("plugin:net", imageSize=32)
    task = train_task(model, freezeBackbone=freeze, augmentation={})
    after = averaged(model.weights, task.run(site_with(tmp_path, train={"cat": 2, "dog": 2})))
    assert sum((after[name] != before).any() for name, before in model.weights.items()) == changing
    assert stage_before_last(network_of(model)) == "conv1"


def test_timms_default_weights_are_found_without_their_tag():
    ours, theirs = (model_of(name, pretrained=True, imageSize=64).weights for name in ("resnet18", "timm:resnet18"))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


def test_torchvisions_weights_are_fetched_and_checked_or_the_run_stops(tmp_path, monkeypatch):
    torch.save(state := models.shufflenet_v2_x1_0().state_dict(), path := tmp_path / "weights-00000000.pth")
    name = f"weights-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    (tmp_path / name).hardlink_to(path)
    monkeypatch.setenv("FEDCORE_CACHE", str(tmp_path / "cache"))
    with serving(tmp_path) as address:
        for file, cause in [("absent-0.pth", "404"), (path.name, "invalid hash")]:
            monkeypatch.setattr(models.ShuffleNet_V2_X1_0_Weights.DEFAULT.value, "url", f"{address}/{file}")
            with pytest.raises(InputError, match=f"is not available.*{cause}.*FEDCORE_MODELS.*pretrained: false"):
                model_of("shufflenet_v2", pretrained=True)
        monkeypatch.setattr(models.ShuffleNet_V2_X1_0_Weights.DEFAULT.value, "url", f"{address}/{name}")
        weights = model_of("shufflenet_v2", pretrained=True, imageSize=64).weights
    assert np.array_equal(weights["backbone.conv5.0.weight"], state["conv5.0.weight"])


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_an_exported_model_gives_the_same_logits_by_its_own_instructions(tmp_path, suffix):
    model = model_of(classes=CLASSES, preprocessing={"resize": 40})
    model = model.model_copy(update={"card": model.card.model_copy(update={"classes": ["c", "a"], "outputs": [2, 0]})})
    about = json.loads(export(model, path := tmp_path / f"model{suffix}").read_text())
    prepare = transforms.Compose(
        [transforms.Resize(about["resize"]), transforms.CenterCrop(about["centerCrop"]), transforms.ToTensor()]
    )
    for photos in ([data.cat()], [data.cat(), data.coffee(), data.astronaut()]):
        pixels = torch.stack([prepare(Image.fromarray(photo)) for photo in photos])
        if suffix == ".onnx":
            onnxruntime.disable_telemetry_events()
            [logits] = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
                None, {"pixels": pixels.numpy()}
            )
        else:
            logits = torch.export.load(path).module()(pixels).detach()
        expected = network_of(model).logits(np.stack([model.card.framing(photo) for photo in photos]))
        np.testing.assert_allclose(logits, expected[:, [2, 0]], atol=1e-6)
    assert about["classes"] == ["c", "a"]
