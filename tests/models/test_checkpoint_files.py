"""The ways in which training scripts save a model. Each gives the original's logits, or is refused with the cause."""

import argparse
import pickle
import re
from collections import defaultdict
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from skimage import data
from torch import nn
from torch.nn.utils import prune
from torchvision import models, transforms

from fedcore.core.errors import InputError
from fedcore.models.checkpoint_files import upload_for
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from tests.harness import experiment_of

PHOTOS = [data.cat(), data.astronaut()]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def inputs_of(size=48, normalisation=IMAGENET):
    steps = [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(*normalisation)]
    return torch.stack([transforms.Compose(steps)(Image.fromarray(photo)) for photo in PHOTOS])


@torch.no_grad()
def settled(network, inputs):
    """The network with BatchNorm statistics of its own, without which random weights give every image one answer."""
    for module in network.modules():
        module.momentum = 1
    network(torch.cat([inputs, inputs.flip(2), inputs.flip(3)]))
    return network.eval()


def resnet(seed=0, **options):
    torch.manual_seed(seed)
    return settled(timm.create_model("test_resnet", num_classes=3, zero_init_last=False, **options), inputs_of())


def adopt(path, **model):
    experiment = experiment_of(model={"name": "timm:test_resnet", "weights": path.name, "imageSize": 48, **model})
    return starting_classifier(experiment.spec, ["a", "b", "c"], upload_for(experiment, path.parent, print))


@torch.no_grad()
def assert_same_logits(model, original, inputs=None):
    expected = original(inputs_of() if inputs is None else inputs)
    logits = network_of(model).logits(np.stack([model.card.framing(photo) for photo in PHOTOS]))
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    assert (expected[0] - expected[1]).abs().max() > 5e-3


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def savez(path, *arrays, **named):
    with path.open("wb") as stream:
        np.savez(stream, *arrays, **named)


def with_a_training_scripts_notes(network, path):
    optimizer = torch.optim.Adam(network.parameters(), lr=0)
    network(inputs_of()).sum().backward()
    optimizer.step()
    notes = {"auc": np.float64(0.9), "confusion": np.eye(3), "args": argparse.Namespace(data=Path("images"))}
    notes |= {"history": defaultdict(list, loss=[np.float32(1)]), "rng": torch.get_rng_state(), "arch": "test_resnet"}
    torch.save({"weights": network.state_dict(), "opt": optimizer.state_dict(), "model_ema": None, **notes}, path)


def with_wrapped_parts(network, path):
    wrapped = deepcopy(network)
    wrapped.layer1, wrapped.layer2 = nn.DataParallel(wrapped.layer1), torch.compile(wrapped.layer2, backend="eager")
    torch.save({"state_dict": nn.ModuleDict({"net": wrapped}).state_dict()}, path)


def pruned(network, path):
    prune.l1_unstructured(network.fc, "weight", 0.5)
    torch.save(network.state_dict(), path)


def in_precision(dtype):
    def save(network, path):
        torch.save(network.to(dtype).state_dict(), path)
        network.float()

    return save


SAVED = {
    "unnamed arrays": lambda net, path: savez(path, *net.state_dict().values()),
    "unnamed arrays without counters": lambda net, path: savez(path, *(t for t in net.state_dict().values() if t.ndim)),
    "named arrays": lambda net, path: savez(path, **net.state_dict()),
    "a list of tensors": lambda net, path: torch.save(list(net.state_dict().values()), path),
    "torch's older format": lambda net, path: torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False),
    "an AveragedModel": lambda net, path: torch.save(torch.optim.swa_utils.AveragedModel(net).state_dict(), path),
    "notes": with_a_training_scripts_notes,
    "wrapped parts": with_wrapped_parts,
    "pruned": pruned,
    "float16": in_precision(torch.float16),
    "bfloat16": in_precision(torch.bfloat16),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_checkpoint_gives_the_originals_logits(tmp_path, way):
    SAVED[way](original := resnet(), path := tmp_path / "file")
    assert_same_logits(adopt(path), original)


def test_unnamed_arrays_may_end_in_a_head_of_their_own(tmp_path):
    original = resnet().train()
    original.fc = nn.Sequential(nn.Linear(original.num_features, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    savez(path := tmp_path / "file", *settled(original, inputs_of()).state_dict().values())
    assert_same_logits(adopt(path, head=["linear", "batchnorm", "tanh", "linear"]), original)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_an_object_beside_the_weights_is_skipped_and_not_run(tmp_path):
    torch.save({"model": (original := resnet()).state_dict(), "extra": Trap(tmp_path / "sprung")}, tmp_path / "file")
    assert_same_logits(adopt(tmp_path / "file"), original)
    assert not (tmp_path / "sprung").exists()
    torch.load(tmp_path / "file", weights_only=False)["extra"].close()
    assert (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        (lambda plain, ema: {"state_dict": plain, "state_dict_ema": ema}, "ema"),
        (lambda plain, ema: {"model": plain, "model_ema": under("module.", ema)}, "ema"),
        (lambda plain, ema: {"model": plain, "ema": {"decay": 0.9, "shadow_params": list(ema.values())}}, "plain"),
        (lambda plain, ema: {"state_dict": under("model.", plain) | under("ema.module.", ema)}, "plain"),
        (lambda plain, ema: {"model": under("_orig_mod.net.", plain) | {"loss.weight": torch.ones(3)}}, "plain"),
    ],
)
def test_with_more_than_one_network_it_asks_and_its_suggestion_works(tmp_path, content, meant):
    networks = {"plain": resnet(0), "ema": resnet(1)}
    torch.save(content(*(network.state_dict() for network in networks.values())), path := tmp_path / "file")
    with pytest.raises(InputError, match="EMA") as refusal:
        adopt(path)
    assert_same_logits(
        adopt(path, weightsKey=re.search(r'"weightsKey: (.+?)"', str(refusal.value))[1]), networks[meant]
    )


def test_densenets_old_names_are_read(tmp_path):
    original = settled(models.densenet121(num_classes=3), inputs_of())
    old = {re.sub(r"(layer\d+\.[a-z]+)(\d)", r"\1.\2", name): t for name, t in original.state_dict().items() if t.ndim}
    assert "features.denseblock1.denselayer1.norm.1.weight" in old
    torch.save(old, path := tmp_path / "file")
    assert_same_logits(adopt(path, name="torchvision:densenet121"), original)


@pytest.mark.parametrize(
    ("name", "transforms_input", "normalisation"),
    [
        ("inception_v3", True, IMAGENET),
        ("torchvision:inception_v3", False, IMAGENET),
        ("torchvision:googlenet", True, ([0.3, 0.4, 0.6], [0.1, 0.2, 0.4])),
    ],
)
def test_inception_needs_to_be_told_of_transform_input(tmp_path, name, transforms_input, normalisation):
    options = {"num_classes": 3, "transform_input": transforms_input, "init_weights": False}
    original, inputs = models.get_model(name.removeprefix("torchvision:"), **options), inputs_of(139, normalisation)
    state = original.state_dict()  # with the auxiliary heads, which need larger images than these
    original.AuxLogits = original.aux1 = original.aux2 = None
    torch.save(state | settled(original, inputs).state_dict(), path := tmp_path / "file")
    preprocessing = dict(zip(("mean", "std"), normalisation, strict=True))
    with pytest.raises(InputError, match=r"transform_input.*transformInput: true.*transformInput: false"):
        adopt(path, name=name, imageSize=139, preprocessing=preprocessing)
    model = adopt(path, name=name, imageSize=139, preprocessing=preprocessing | {"transformInput": transforms_input})
    assert_same_logits(model, original, inputs)


def saving(content):
    return lambda path: torch.save(content(), path)


def without(part):
    return saving(lambda: {name: tensor for name, tensor in resnet().state_dict().items() if part not in name})


def with_also(**tensors):
    return saving(lambda: resnet().state_dict() | tensors)


@pytest.mark.parametrize(
    ("save", "model", "cause"),
    [
        (saving(lambda: {"model": resnet()}), {}, r"Python objects \(timm.models.resnet.ResNet.*weights_only=False"),
        (
            lambda path: torch.save({"auc": np.float64(1)}, path, _use_new_zipfile_serialization=False),
            {},
            r"Python objects \(numpy._core.multiarray.scalar",
        ),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), {}, "a Python pickle"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), {}, "git lfs pull"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"), {}, "as Keras writes"),
        (lambda path: path.write_bytes(b""), {}, "damaged"),
        (lambda path: savez(path, np.array([None])), {}, "parameters_to_ndarrays"),
        (lambda path: savez(path, *(p.detach() for p in resnet().parameters())), {}, r"unnamed arrays.*parameters\(\)"),
        (without("fc."), {}, "a backbone with no classifier"),
        (without("running_"), {}, "no BatchNorm statistics"),
        (with_also(**{"fc.lora_A.weight": torch.ones(1)}), {}, "LoRA"),
        (with_also(**{"fc.weight": torch.ones(3, 96, dtype=torch.int8)}), {}, "is quantised"),
        (with_also(), {"weightsKey": "teacher"}, 'no weights under "teacher"'),
        (saving(lambda: timm.create_model("test_resnet", in_chans=1).state_dict()), {}, "takes grey images"),
        (saving(lambda: timm.create_model("test_vit").state_dict()), {"name": "timm:test_vit"}, "at another size"),
        (with_also(), {"name": "torchvision:vit_b_32"}, "cannot be built for images of 48 px"),
        (  # The same tensors, but another padding and BatchNorm epsilon.
            saving(lambda: {"arch": "tf_efficientnet_b3", "state_dict": {"conv_stem.weight": torch.ones(1)}}),
            {"name": "efficientnet_b3"},
            'Write "name: timm:tf_efficientnet_b3"',
        ),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, save, model, cause):
    save(path := tmp_path / "file")
    with pytest.raises(InputError, match=cause):
        adopt(path, **model)
