import copy

import numpy as np
import torch
from PIL import Image

from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Update, averaged
from fedcore.data.scanning import scan
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.protocol.site import seeded
from fedcore.protocol.sums import Sum
from tests.harness import asynchronous, experiment_of, federation
from tests.pictures import write_classes
from tests.sites import train


def test_changes_are_weighted_by_examples_and_counters_are_left_alone():
    start = {"w": np.array([1, 1, 1], np.float32), "batches": np.array(7)}
    running = Sum(Update.zero(start, parts := Trainable(parameters=["w"])))
    running.add(Update.between(start, {"w": np.array([5, 1, 1], np.float32), "batches": np.array(9)}, parts, 1, loss=0))
    running.add(
        Update.between(start, {"w": np.array([1, 5, 1], np.float32), "batches": np.array(99)}, parts, 3, loss=0)
    )
    end = averaged(start, running.total())
    assert (end["w"].tolist(), end["batches"]) == ([2, 4, 1], 7)


def plain_fedavg(start, folders, classes, rounds):
    """FedAvg as a tutorial would write it. It shares only the network, the files' order and the seeds."""
    model = network_of(start)
    mean, std = torch.tensor(start.card.mean), torch.tensor(start.card.std)
    for number in range(1, rounds + 1):
        trained = []
        for site, folder in folders.items():
            examples = [e for e in scan(folder).examples if e.split == "train"]
            images = torch.tensor(np.stack([Image.open(folder / e.file) for e in examples]))
            inputs = ((images / 255 - mean) / std).permute(0, 3, 1, 2).to(next(model.parameters()).device)
            labels = torch.tensor([classes.index(e.label) for e in examples], device=inputs.device)
            random, local = seeded(0, site, f"train.{number}.fit"), copy.deepcopy(model).train()
            torch.manual_seed(random.integers(2**63))
            optimiser = torch.optim.AdamW(local.parameters(), 1e-3, weight_decay=1e-4, fused=True)
            assert len(labels) % 8 != 1
            for _ in range(2):
                for rows in torch.tensor(random.permutation(len(labels))).split(8):
                    optimiser.zero_grad()
                    torch.nn.functional.cross_entropy(local(inputs[rows]), labels[rows]).backward()
                    optimiser.step()
            trained.append((len(labels), local.state_dict()))
        total = sum(count for count, _ in trained)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                change = sum((count * (state[name] - tensor)).double() for count, state in trained)
                tensor += change.float() / total
    return model.weights()


@asynchronous
async def test_fedavg_over_the_bus_equals_a_plain_loop_and_a_site_without_a_class_keeps_its_labels(
    nats_server, tmp_path
):
    holdings = {"a": {"cat": 12, "dog": 20, "fox": 12}, "b": {"cat": 10, "fox": 20}, "c": {"dog": 6}}
    folders = {site: write_classes(tmp_path / site, counts, seed=ord(site)) for site, counts in holdings.items()}
    spec = experiment_of(model={"name": "small_cnn"}, train={"rounds": 3, "mixedPrecision": False}).spec
    async with federation(nats_server, tmp_path, folders) as bed:
        census = await take_census(bed.coordinator(spec), spec)
        start = starting_classifier(spec, census.classes)
        trained = await train(bed.coordinator(spec), census, start, spec.train)

    assert census.classes == ["cat", "dog", "fox"]
    assert trained.outcome.history.best_round == 3
    for name, expected in plain_fedavg(start, folders, ["cat", "dog", "fox"], rounds=3).items():
        np.testing.assert_allclose(trained.best.weights[name], expected, atol=1e-6, err_msg=name)
    assert np.abs(trained.best.weights["head.3.weight"] - start.weights["head.3.weight"]).max() > 0.005
