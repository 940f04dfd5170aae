"""A round with no training, for four sites that each have a process: against Flower's two servers, and bare sockets."""

import math
import socket
import time
from collections.abc import Iterator
from multiprocessing import Process
from statistics import median

import numpy as np

from benchmarks.idle import ROUNDS, idle_rounds
from benchmarks.peer import APPS, flower
from benchmarks.rows import Row, cost

SITES = 4


def measure() -> Iterator[Row]:
    ours = idle_rounds(SITES, workers=SITES)
    peers = {
        "sockets": _over_sockets(sum(map(math.prod, ours.shapes))),
        "legacy": flower(ours.shapes, "python", APPS / "legacy.py", SITES, ROUNDS).found["seconds"],
        "superlink": flower(ours.shapes, "bash", APPS / "deploy.sh", APPS / "plain").found,
    }
    for name, seconds in peers.items():
        row = cost(f"round-overhead/{name}", ours.seconds, median(seconds[1:]), "s a round")
        yield row | {"broker": ours.brokering}


def _over_sockets(size: int) -> list[float]:
    """The same transfers over bare sockets, with nothing checked or stored."""
    weights, arrived, seconds = np.ones(size, np.float32), np.empty(size, np.float32), []
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(SITES):
            Process(target=_site, args=(server.getsockname(), size)).start()
        links = [server.accept()[0] for _ in range(SITES)]
    for _ in range(ROUNDS):
        began = time.monotonic()
        for link in links:
            link.sendall(weights.data)
        weights[:] = 0
        for link in links:
            link.recv_into(arrived.data.cast("B"), flags=socket.MSG_WAITALL)
            weights += arrived
        weights /= SITES
        seconds.append(time.monotonic() - began)
    assert (weights == 1 + ROUNDS).all()
    return seconds


def _site(address: tuple[str, int], size: int) -> None:
    with socket.create_connection(address) as link:
        weights = np.empty(size, np.float32)
        for _ in range(ROUNDS):
            link.recv_into(weights.data.cast("B"), flags=socket.MSG_WAITALL)
            weights += 1
            link.sendall(weights.data)
