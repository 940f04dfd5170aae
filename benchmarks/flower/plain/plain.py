"""Flower's FedAvg with no training, by its Message API, for deploy.sh."""

import json
import os
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

SITES, ROUNDS, STEP = 4, 3, 0.01

client = ClientApp()
server = ServerApp()


@client.train()
def idle(message: Any, context: Any) -> Any:
    moved = ArrayRecord([array + np.float32(STEP) for array in message.content["arrays"].to_numpy_ndarrays()])
    return Message(RecordDict({"arrays": moved, "metrics": MetricRecord({"num-examples": 500})}), reply_to=message)


@server.main()
def aggregate(grid: Any, context: Any) -> None:
    folder, times, random = Path(os.environ["PEER"]), [], np.random.default_rng(0)
    start = [random.standard_normal(shape, np.float32) for shape in json.loads((folder / "given.json").read_text())]
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
    end = strategy.start(grid, ArrayRecord(start), ROUNDS, evaluate_fn=lambda *_: times.append(time.monotonic()))
    assert np.allclose(end.arrays.to_numpy_ndarrays()[0], start[0] + ROUNDS * STEP, atol=1e-4), (
        "a round did not come out"
    )
    (folder / "found.json").write_text(json.dumps([later - earlier for earlier, later in pairwise(times)]))
