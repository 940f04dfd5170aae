"""Flower's SecAgg+ with no training. It is given the arrays' shapes, and finds each round's seconds.

deploy.sh runs it as Flower is deployed. As a program, it hands its messages over in memory, to sites that are threads,
and so pays for no process, serialisation, network or disk.
"""

import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import Context, RecordDict, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity

SITES, ROUNDS, STEP = 4, 2, 0.01


class Idle(NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        return [array + np.float32(STEP) for array in parameters], 500, {}


client = ClientApp(lambda context: Idle().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def aggregate(grid: Any, context: Context) -> None:
    folder, seconds, means = Path(os.environ["PEER"]), [], []
    secure = SecAggPlusWorkflow(num_shares=SITES, reconstruction_threshold=SITES // 2 + 1)

    def timed(grid: Any, context: Context) -> None:
        began = time.monotonic()
        secure(grid, context)
        seconds.append(time.monotonic() - began)

    start = [np.zeros(shape, np.float32) for shape in json.loads((folder / "given.json").read_text())]
    strategy = FedAvg(
        fraction_evaluate=0,
        min_available_clients=SITES,
        min_fit_clients=SITES,
        initial_parameters=ndarrays_to_parameters(start),
        evaluate_fn=lambda number, arrays, config: means.append(float(arrays[0].mean())),
    )
    DefaultWorkflow(timed)(grid, LegacyContext(context, ServerConfig(ROUNDS), strategy))
    assert abs(means[-1] - ROUNDS * STEP) < 1e-3, "a round did not come out"
    (folder / "found.json").write_text(json.dumps(seconds))


class InMemory:
    """As much of a Grid as the workflows use."""

    run = SimpleNamespace(run_id=1)

    def __init__(self) -> None:
        self._contexts = {node: _context(node) for node in range(2, 2 + SITES)}

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(self, messages: Iterable[Any], timeout: float | None = None) -> list[Any]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda one: client(deepcopy(one), self._contexts[one.metadata.dst_node_id]), messages))


def _context(node: int) -> Context:
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


if __name__ == "__main__":
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # as its runtime would
    server(InMemory(), _context(1))
