"""The user's own loop, network, transform and loss, at one site."""

import hashlib

import numpy as np
import pytest
import torch

from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.own_code import allow, pinned
from fedcore.local.code_files import with_code_pinned
from fedcore.models.networks import network_of
from fedcore.site.config import SiteSettings
from fedcore.site.policy import SIMULATION_POLICY
from fedcore.site.preflight import objections
from tests.harness import experiment_of
from tests.manual import blocks
from tests.plugins import install
from tests.sites import model_of, site_at, site_with, train_task, training_arrays

MANUALS = blocks("docs/how-to/bring-your-own-code.md", "python")[0]
LOOP = """
import torch

def train(net, train_loader, val_loader, num_epochs, lr, verbose=False):
    optimiser = torch.optim.SGD(net.parameters(), lr)
    for _ in range(num_epochs):
        for images, labels in train_loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(net(images), labels).backward()
            optimiser.step()
"""


@pytest.fixture
def update_with(tmp_path):
    """One round's update, with each part given as its name in a file of that source."""
    site_with(tmp_path, train={"cat": 4, "dog": 4})

    def update(source="", train=(), **parts):
        (tmp_path / "own.py").write_text(source)
        named = {field: pinned(f"own.py:{name}", tmp_path) for field, name in parts.items()}
        return train_task(model_of(), **named, **dict(train)).run(site_at(tmp_path))

    return update


def test_a_plain_function_gets_its_arguments_by_name(update_with, tmp_path):
    """With one batch and no dropout, SGD's step is the gradient of the mean loss, whoever takes it."""
    source = f"{LOOP}\ndef steady(model, loader, epochs, lr):\n    train(model.eval(), loader, None, epochs, lr)"
    update = update_with(source, {"localEpochs": 1, "learningRate": 0.1}, trainer="steady")
    network = network_of(model_of()).eval()
    images, labels = training_arrays(site_at(tmp_path), network.card)
    torch.nn.functional.cross_entropy(network(network.inputs(images)), torch.tensor(labels)).backward()
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(update.change[name] / len(labels), -0.1 * parameter.grad, atol=1e-6)


def test_a_loss_of_ones_own_replaces_fedcores(update_with):
    sgd = {"optimizer": "sgd", "localEpochs": 1, "weightDecay": 0, "mixedPrecision": False}
    source = "from torch import nn\ndef double(*pair):\n    return 2 * nn.functional.cross_entropy(*pair)"
    ours, doubled = update_with(train=sgd), update_with(source, sgd, criterion="double")
    weights = [name for name in ours.change if name.endswith("weight")]
    for name in weights:
        np.testing.assert_allclose(doubled.change[name], 2 * ours.change[name], atol=1e-6)
    assert max(np.abs(ours.change[name]).max() for name in weights) > 1e-5


@pytest.mark.parametrize(
    "source",
    [
        "from torchvision.transforms import v2\nvary = v2.Compose([v2.ColorJitter(0.5), v2.RandomRotation(30)])",
        "from monai.transforms import RandGaussianNoise\nvary = RandGaussianNoise(prob=1)",
        "import random\ndef vary(image):\n    return image * random.random()",
    ],
    ids=["torchvision", "MONAI", "Python"],
)
def test_a_random_transform_counts_and_gives_the_same_update_when_a_round_is_repeated(update_with, source):
    first, again = (update_with(source, transform="vary").change for _ in range(2))
    np.testing.assert_equal(first, again)
    assert any((first[name] != change).any() for name, change in update_with().change.items())


def test_parts_from_a_package_give_the_update_that_they_give_from_a_file(update_with, tmp_path, monkeypatch):
    install(tmp_path / "packages", monkeypatch)
    source = "from torch.nn import MultiMarginLoss\nfrom torchvision.transforms.functional import invert"
    packaged = update_with(train={"transform": "plugin:invert", "criterion": "plugin:margin"})
    np.testing.assert_equal(
        packaged.change, update_with(source, transform="invert", criterion="MultiMarginLoss").change
    )
    with pytest.raises(InputError, match='No installed package offers "magrin"'):
        update_with(train={"criterion": "plugin:magrin"})


@pytest.mark.parametrize(
    ("source", "part", "words"),
    [
        (MANUALS, {"trainer": "Rmsprob"}, 'has no "Rmsprob". Did you mean "RmsProp"'),
        (MANUALS.replace("TrainStats(loss=fmean(losses))", "None"), {"trainer": "RmsProp"}, "fit returned NoneType"),
        ("import sys\nsys.exit(3)", {"trainer": "train"}, "failed in own.py, line 2. SystemExit"),
        ("def fit(:", {"trainer": "fit"}, r"SyntaxError: .*\(own.py, line 1\)"),
        ("def f(model):\n    1 / 0", {"trainer": "f"}, "Its trainer failed in own.py, line 2. ZeroDivisionError"),
        ("def f(model, optimiser): ...", {"trainer": "f"}, 'needs "optimiser", and fedcore gives only'),
        ("def f(loader): ...", {"trainer": "f"}, 'takes no "model"'),
        ("def f(image):\n    return image[:, :9]", {"transform": "f"}, r"must keep the shape \(3, 32, 32\)"),
        ("def f(outputs, targets):\n    return outputs[99]", {"criterion": "f"}, "Its loss failed in own.py, line 2"),
    ],
    ids=["misspelt", "no result", "exits", "syntax", "raises", "unknown argument", "no model", "crops", "loss"],
)
def test_faulty_code_gets_a_clear_error(update_with, source, part, words):
    with pytest.raises(FedcoreError, match=words):
        update_with(source, **part)


def test_a_site_runs_no_file_that_its_owner_has_not_listed_with_that_content(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    (unlisted := tmp_path / "train.py").write_text(source)
    (listed := tmp_path / "ours.py").write_text(f"{source}\n")
    allow([listed, tmp_path / "gone.py"])
    site = site_with(tmp_path, train={"cat": 2, "dog": 2})
    for digest in ("", f"@{hashlib.sha256(source.encode()).hexdigest()}"):
        with pytest.raises(InputError, match="List that very file"):
            train_task(model_of(), trainer=f"{unlisted}:train{digest}").run(site)
    assert not (tmp_path / "ran").exists()


def test_checking_an_experiment_at_a_site_does_not_list_its_files(tmp_path):
    (file := tmp_path / "own.py").write_text(LOOP)
    spec = with_code_pinned(experiment_of(train={"trainer": "own.py:train"}), tmp_path, allows=False).spec
    site = SiteSettings(name="a", datasets={"data": tmp_path}, state=tmp_path, cache=tmp_path, policy=SIMULATION_POLICY)
    ((work, error),) = objections(site, spec, loads_weights=False)
    assert (work, "List that very file" in str(error)) == ("train", True)
    allow([file])
    assert not list(objections(site, spec, loads_weights=False))


@pytest.mark.parametrize("part", ["trainer", "transform", "criterion"])
def test_foreign_code_is_refused_with_noise_on_records_and_not_with_noise_on_sites(part):
    train, privacy = {part: "own.py:f"}, {"noiseMultiplier": 1}
    with pytest.raises(ValueError, match=r"no clipping bounds it|DP-SGD"):
        experiment_of(train=train, privacy=privacy)
    experiment_of(train=train, privacy=privacy | {"level": "site"})
