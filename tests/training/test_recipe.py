import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.v2 import functional as oracle

from fedcore.analyses.augmentation import augmented, may_flip
from fedcore.analyses.training.history import next_settings
from fedcore.analyses.training.local_trainer import LocalOptimiser, batch_loss, batches
from fedcore.analyses.training.update import averaged
from fedcore.core.errors import InputError
from fedcore.models.devices import keep_depthwise_in_float32
from fedcore.models.networks import Network, network_of
from fedcore.spec.model import BUILT_IN
from fedcore.spec.train import Augmentation, TrainSpec
from tests.sites import model_of, site_at, site_with, train_task, training_arrays

STILL = {"crop": 1, "rotation": 0, "shift": 0, "colour": 0}
DEVICES = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")),
    ],
)


@pytest.mark.parametrize(
    ("count", "size", "drop", "sizes"),
    [
        (17, 8, False, [8, 9]),
        (18, 8, False, [8, 8, 2]),
        (16, 8, False, [8, 8]),
        (1, 8, False, [1]),
        (2, 1, False, [1, 1]),
        (17, 8, True, [8, 8]),
        (3, 8, True, [3]),
    ],
)
def test_a_last_batch_of_one_joins_the_one_before_and_an_only_batch_is_never_dropped(count, size, drop, sizes):
    assert [len(rows) for rows in batches(np.arange(count), size, drop)] == sizes


def loss_of(classes, own=None, **recipe):
    network, spec = network_of(model_of(classes="abcd"[:classes])).cpu(), TrainSpec(**recipe)
    return batch_loss(network, spec, next_settings(spec, []), own)


def test_the_losses_equal_torchs_and_the_focal_formula():
    logits, labels = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 0, 0, 1, 1, 3])
    weighted = cross_entropy(logits, labels, torch.tensor([2.0, 3, 1, 6]))
    assert loss_of(4, labels.numpy(), class_weights=True)(logits, labels) == pytest.approx(weighted)
    smoothed = cross_entropy(logits, labels, label_smoothing=0.1)
    assert loss_of(4, label_smoothing=0.1)(logits, labels) == pytest.approx(smoothed)
    right = logits.softmax(dim=1)[range(6), labels]
    assert loss_of(4, loss="focal")(logits, labels) == pytest.approx((-((1 - right) ** 2) * right.log()).mean())


def test_a_certain_answer_has_a_finite_focal_gradient():
    logits = torch.tensor([[100.0, 0]], requires_grad=True)
    loss_of(2, loss="focal", focal_gamma=0.5)(logits, torch.tensor([0])).backward()
    assert logits.grad.isfinite().all()


@given(st.lists(st.sampled_from([0.1, 0.2, 0.20001, 0.3, 0.5]), max_size=20), st.integers(0, 3))
def test_the_rate_falls_as_with_torchs_reduce_on_plateau(losses, patience):
    optimiser = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=patience)
    for loss in losses:
        schedule.step(loss)
    spec = TrainSpec(learning_rate=1, plateau={"patience": patience, "factor": 0.5})
    assert next_settings(spec, losses).learning_rate == optimiser.param_groups[0]["lr"]


@pytest.mark.parametrize(("warmup", "rates"), [(None, [4, 4, 4, 4]), (2, [2, 4, 4, 4]), (20, [1, 2, 3, 4])])
def test_the_rate_rises_over_the_warm_up_or_over_all_of_a_shorter_round(warmup, rates):
    weight, spec = torch.zeros(1), TrainSpec(optimizer="sgd", momentum=0, weight_decay=0, warmup_steps=warmup)
    optimiser = LocalOptimiser([weight], spec, 4, len(rates), None)
    for travelled in np.cumsum(rates):
        optimiser.step([-torch.ones(1)])
        assert weight.item() == travelled


def test_overrides_hold_for_their_rounds_and_the_later_one_wins():
    overrides = [
        {"fromRound": 2, "learningRate": 0.5, "loss": "focal"},
        {"fromRound": 3, "toRound": 3, "learningRate": 7, "localEpochs": 9},
    ]
    found = [next_settings(TrainSpec(learning_rate=1, overrides=overrides), [None] * done) for done in range(4)]
    assert [tuple(dict(settings).values()) for settings in found] == [
        (1, 2, "cross-entropy"),
        (0.5, 2, "focal"),
        (7, 9, "focal"),
        (0.5, 2, "focal"),
    ]


class Always:
    """Every draw is the top of its range."""

    def uniform(self, low, high, size):
        return np.full(size, float(high))

    def choice(self, options, size):
        return np.full(size, options[-1])


@pytest.mark.parametrize(
    ("change", "flip", "expected"),
    [
        ({}, False, lambda x: x),
        ({}, True, oracle.horizontal_flip),
        ({"rotation": 90}, False, lambda x: oracle.rotate(x, 90)),
        ({"shift": 0.25}, False, lambda x: oracle.affine(x, 0, [-8, -8], 1, [0, 0])),
        (
            {"colour": 0.2},
            False,
            lambda x: oracle.adjust_saturation(oracle.adjust_contrast(oracle.adjust_brightness(x, 1.2), 1.2), 1.2),
        ),
    ],
)
def test_each_augmentation_equals_torchvisions(change, flip, expected):
    pixels = oracle.to_image(Image.fromarray(data.cat()).resize((32, 32)))[None].as_subclass(torch.Tensor) / 255
    found, _ = augmented(pixels, (32, 32), Augmentation(**STILL | change), flip, Always())
    torch.testing.assert_close(found, expected(pixels), atol=1e-3, rtol=0)


def test_crops_stay_inside_the_image_and_keep_the_stated_area():
    ramp = torch.linspace(0, 1, 200).expand(300, 3, 200, 200)
    crops = augmented(ramp, (20, 20), Augmentation(**STILL | {"crop": 0.5}), False, np.random.default_rng(0))[0][:, 0]
    areas = ((crops[:, 0, -1] - crops[:, 0, 0]) * 20 / 19 * 199 / 200) ** 2
    assert (areas.min(), areas.max()) == pytest.approx((0.5, 1), abs=0.02)


@pytest.mark.parametrize(
    ("classes", "flips"),
    [("0 1", False), ("b d", False), ("Six nine", False), ("left_eye right_eye", False), ("cat bright leftover", True)],
)
def test_digits_letters_and_sides_are_not_flipped_unless_asked(classes, flips):
    assert may_flip(Augmentation(), classes.split()) is flips
    assert may_flip(Augmentation(flip=not flips), classes.split()) is not flips


def test_sgd_with_the_proximal_term_equals_a_plain_loop_on_fedproxs_objective(tmp_path):
    model, site = model_of(), site_with(tmp_path, train={"cat": 5, "dog": 3})
    recipe = {"optimizer": "sgd", "learningRate": 0.05, "batchSize": 4, "mixedPrecision": False, "classWeights": True}
    update = train_task(model, strategy="fedprox", proximalMu=3, **recipe).run(site)

    network, random = network_of(model).train(), np.random.default_rng(0)
    images, labels = training_arrays(site, model.card)
    anchors = [parameter.detach().clone() for parameter in network.parameters()]
    optimiser = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    torch.manual_seed(random.integers(2**63))
    for rows in np.concatenate([random.permutation(8), random.permutation(8)]).reshape(4, 4):
        logits = network(network.inputs(images[rows]))
        loss = cross_entropy(
            logits, torch.tensor(labels[rows], device=network.device), logits.new_tensor([1 / 5, 1 / 3])
        )
        distance = sum(((now - then) ** 2).sum() for now, then in zip(network.parameters(), anchors, strict=True))
        optimiser.zero_grad()
        (loss + 3 / 2 * distance).backward()
        optimiser.step()
    for name, array in averaged(model.weights, update).items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(array, network.weights()[name], atol=1e-5, err_msg=name)


@DEVICES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_takes_nearly_the_float32_step(tmp_path, monkeypatch, device, dtype):
    monkeypatch.setattr("fedcore.models.networks.best_device", lambda: torch.device(device))
    monkeypatch.setattr("fedcore.analyses.training.local_trainer.mixed_type", lambda device: dtype)
    monkeypatch.setattr("fedcore.models.blocks.HEAD_DROPOUT", 0)
    model, _ = model_of(), site_with(tmp_path, train={"cat": 4, "dog": 4})
    recipe = {"optimizer": "sgd", "strategy": "fedprox", "proximalMu": 100}
    full, mixed = (train_task(model, mixedPrecision=on, **recipe).run(site_at(tmp_path)).change for on in (False, True))
    exact, near = full["head.3.weight"], mixed["head.3.weight"]
    assert near.dtype == np.float32
    assert 1e-5 < np.linalg.norm(near - exact) / np.linalg.norm(exact) < 0.05


@pytest.mark.parametrize("name", ["resnet18", "hvr18"])
def test_a_frozen_backbone_sees_each_image_once_and_trains_as_it_would_uncached(tmp_path, monkeypatch, name):
    model, _ = model_of(name, imageSize=33), site_with(tmp_path, train={"cat": 4, "dog": 4})
    task = train_task(model, freezeBackbone=True, mixedPrecision=False, optimizer="sgd")
    uncached = task.model_copy(update={"parts": task.parts.model_copy(update={"has_fixed_features": False})})
    expected, seen = uncached.run(site_at(tmp_path)), []
    pixels = Network.pixels
    monkeypatch.setattr(Network, "pixels", lambda self, framed: seen.append(len(framed)) or pixels(self, framed))
    _, update = task.run(site_at(tmp_path)), task.run(site_at(tmp_path))
    assert sum(seen) == 8
    assert {key.partition(".")[0] for key in update.change} == ({"head", "neck"} if name == "hvr18" else {"head"})
    assert not update.means
    for key, change in expected.change.items():
        np.testing.assert_allclose(update.change[key], change, atol=1e-5)
    assert np.abs(update.change["head.3.weight"]).max() > 1e-4


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_model_trains_at_its_smallest_size_on_three_images_of_one_class(tmp_path, name):
    model = model_of(name, imageSize=BUILT_IN[name].smallest_size)
    task = train_task(model, localEpochs=1, batchSize=2, classWeights=True, augmentation={})
    weights = averaged(model.weights, task.run(site_with(tmp_path, train={"dog": 3})))
    network_of(model.with_weights(weights))  # which loads strictly
    assert {(a.dtype.name, a.shape) for key, a in weights.items() if key.endswith("batches_tracked")} == {("int64", ())}
    assert all(np.isfinite(array).all() for array in weights.values())
    assert (weights["head.3.bias"] - model.weights["head.3.bias"] > 0).tolist() == [False, True]


def test_a_single_image_trains_where_the_last_feature_map_is_one_cell(tmp_path):
    model = model_of("timm:resnet10t", imageSize=32)
    update = train_task(model).run(site_with(tmp_path, train={"cat": 1}))
    assert np.abs(update.change["backbone.conv1.0.weight"]).max() > 0


def test_personal_batchnorm_is_refused_for_a_model_that_has_none():
    with pytest.raises(InputError, match="has no BatchNorm"):
        train_task(model_of("timm:test_vit", imageSize=32), personalize="batchnorm")


def test_only_depthwise_convolutions_are_kept_in_float32():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([torch.nn.Conv2d(4, 4, 3, groups=4), torch.nn.Conv2d(4, 4, 3)])
    inputs = torch.randn(2, 4, 8, 8)
    in_float32 = [layer(inputs) for layer in layers]
    keep_depthwise_in_float32(layers)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layers[0](inputs), in_float32[0])
        assert layers[0](inputs.bfloat16()).dtype == layers[1](inputs).dtype == torch.bfloat16


class CountingReads(TorchDispatchMode):
    """Counts the operations whose result the host needs, and for which it would therefore wait on a GPU."""

    reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.reads += not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)
        return func(*args, **kwargs or {})


def test_a_training_step_reads_nothing_back_from_the_device(tmp_path):
    site, reads = site_with(tmp_path, train={"cat": 8, "dog": 8}), []
    for epochs in (1, 3):
        task = train_task(model_of(imageSize=32), batchSize=4, localEpochs=epochs, augmentation={})
        with CountingReads() as counter:
            task.run(site)
        reads.append(counter.reads)
    assert reads[0] == reads[1] > 0  # the round's loss is read once


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_gpu_is_not_waited_for_step_by_step(tmp_path):
    site, waits = site_with(tmp_path, train={"cat": 8, "dog": 8}), []
    for epochs in (1, 1, 3):  # the first also sets the GPU up
        task = train_task(model_of(imageSize=32), batchSize=4, localEpochs=epochs, augmentation={})
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                task.run(site)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(len(caught))
    assert waits[1] == waits[2]
