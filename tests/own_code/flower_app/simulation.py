"""Flower's simulation of four clients on equal shares of MNIST, one of which calls its fours nines. It is recorded."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from client import FlowerClient, Net
from flwr import server as legacy
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.utils.data import DataLoader

from fedcore.flower import record

PEER, CLIENTS, EACH, ROUNDS = Path(os.environ["PEER"]), 4, 800, 4
GIVEN = json.loads((PEER / "given.json").read_text())


class NamedClient(FlowerClient):
    def __init__(self, context):
        self.number, digits = context.node_config["partition-id"], np.load(GIVEN["digits"])
        images, labels = (digits[f"train_{part}"][self.number :: CLIENTS][:EACH] for part in ("images", "labels"))
        if self.number == GIVEN["mislabelling"]:
            labels = np.where(labels == 4, 9, labels)
        items = [
            {"img": torch.tensor(image[None]) / 127.5 - 1, "label": int(label)}
            for image, label in zip(images, labels, strict=True)
        ]
        torch.manual_seed(self.number)
        super().__init__(Net(), DataLoader(items, 32, shuffle=True), None, 1)

    def fit(self, parameters, config):
        arrays, examples, _ = super().fit(parameters, config)
        return arrays, examples, {"partition-id": self.number}


def recorded(strategy):
    return record(strategy, GIVEN["folder"], model=GIVEN["model"], classes=list("0123456789"))


def first_arrays():
    torch.manual_seed(0)
    return [tensor.numpy() for tensor in Net().state_dict().values()]


def with_messages():
    server, client = ServerApp(), ClientApp()

    @client.train()
    def train(message, context):
        arrays, examples, said = NamedClient(context).fit(message.content["arrays"].to_numpy_ndarrays(), {})
        reply = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": examples, **said})}
        return Message(RecordDict(reply), reply_to=message)

    @server.main()
    def main(grid, context):
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
        keep(recorded(strategy).start(grid, ArrayRecord(first_arrays()), ROUNDS).arrays.to_numpy_ndarrays())

    return server, client


def with_results():
    def components(context):
        strategy = legacy.strategy.FedAvg(
            fraction_evaluate=0,
            min_fit_clients=CLIENTS,
            min_available_clients=CLIENTS,
            initial_parameters=ndarrays_to_parameters(first_arrays()),
            evaluate_fn=lambda number, arrays, config: keep(arrays),
        )
        return legacy.ServerAppComponents(strategy=recorded(strategy), config=legacy.ServerConfig(ROUNDS))

    return ServerApp(server_fn=components), ClientApp(lambda context: NamedClient(context).to_client())


def keep(arrays):
    """Writes down what Flower's own model says of the test digits."""
    (net := Net()).load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, arrays), strict=True)))
    images = torch.tensor(np.load(GIVEN["digits"])["test_images"][:, None]) / 127.5 - 1
    (PEER / "found.json").write_text(json.dumps(net(images).argmax(dim=1).tolist()))


if __name__ == "__main__":
    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"include_dashboard": False, "num_cpus": 1}}
    apps = with_messages() if GIVEN["api"] == "messages" else with_results()
    run_simulation(*apps, CLIENTS, backend_config=backend)
