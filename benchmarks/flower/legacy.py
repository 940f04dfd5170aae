"""Flower's legacy gRPC server and a process for each site, with no training."""

import json
import os
import resource
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

ADDRESS, STEP = "127.0.0.1:8080", 0.01


class Idle(NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        return [array + np.float32(STEP) for array in parameters], 500, {}


def serve(folder: Path, sites: int, rounds: int) -> None:
    def note(number: int, arrays: list[np.ndarray], config: Any) -> None:
        assert np.allclose(arrays[0], first + number * STEP, atol=1e-4), "a round did not come out"
        times.append(time.monotonic())

    times, random = list[float](), np.random.default_rng(0)
    start = [random.standard_normal(shape, np.float32) for shape in json.loads((folder / "given.json").read_text())]
    first, everyone = start[0], {"min_available_clients": sites, "min_fit_clients": sites}
    strategy = FedAvg(
        fraction_evaluate=0, initial_parameters=ndarrays_to_parameters(start), evaluate_fn=note, **everyone
    )
    del start
    for _ in range(sites):
        subprocess.Popen([sys.executable, __file__])
    start_server(server_address=ADDRESS, config=ServerConfig(rounds), strategy=strategy)
    seconds = [later - earlier for earlier, later in pairwise(times)]
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (folder / "found.json").write_text(json.dumps({"seconds": seconds, "peak": peak}))


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(Path(os.environ["PEER"]), *map(int, sys.argv[1:]))
    else:
        time.sleep(2)  # for the server to listen
        start_client(server_address=ADDRESS, client=Idle().to_client(), insecure=True)
