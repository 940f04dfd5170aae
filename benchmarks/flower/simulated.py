"""Flower's simulation engine on fedcore's own network, shards and recipe, with a Ray actor for each core."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor, nn

FOLDER = Path(os.environ["PEER"])
GIVEN = json.loads((FOLDER / "given.json").read_text())
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

client, server = ClientApp(), ServerApp()


def small_cnn(arrays: Any = None) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 16, 2), (16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)
    if arrays:
        network.load_state_dict(arrays.to_torch_state_dict())
    return network


def examples(name: object, split: str) -> tuple[Tensor, Tensor]:
    with np.load(FOLDER / f"{name}.npz") as shard:
        pixels, labels = torch.tensor(shard[f"{split}_images"]), torch.tensor(shard[f"{split}_labels"])
    return (pixels.permute(0, 3, 1, 2) / 255 - MEAN) / STD, labels


@torch.inference_mode()
def tested(arrays: Any, images: Tensor, labels: Tensor) -> dict[str, float]:
    right = small_cnn(arrays).eval()(images).argmax(dim=1) == labels
    return {"accuracy": right.float().mean().item(), "num-examples": len(labels)}


@client.train()
def train(message: Any, context: Any) -> Any:
    network = small_cnn(message.content["arrays"])
    images, labels = examples(context.node_config["partition-id"], "train")
    optimiser = torch.optim.AdamW(network.parameters(), GIVEN["learningRate"], weight_decay=1e-4, fused=True)
    for _ in range(GIVEN["localEpochs"]):
        for rows in torch.randperm(len(labels)).split(GIVEN["batchSize"]):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimiser.step()
    reply = {"arrays": ArrayRecord(network.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(reply), reply_to=message)


@client.evaluate()
def validate(message: Any, context: Any) -> Any:
    figures = tested(message.content["arrays"], *examples(context.node_config["partition-id"], "val"))
    return Message(RecordDict({"metrics": MetricRecord(figures)}), reply_to=message)


@server.main()
def aggregate(grid: Any, context: Any) -> None:
    share, sampled = GIVEN["sampled"] / GIVEN["sites"], GIVEN["sampled"]
    strategy = FedAvg(share, share, sampled, sampled, min_available_nodes=GIVEN["sites"])
    end = strategy.start(grid, ArrayRecord(small_cnn().state_dict()), GIVEN["rounds"])
    (FOLDER / "found.json").write_text(json.dumps(tested(end.arrays, *examples("all", "test"))["accuracy"]))


if __name__ == "__main__":
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"include_dashboard": False}}
    run_simulation(server, client, GIVEN["sites"], backend_config=backend)
