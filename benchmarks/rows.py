"""The rows of build/bench.json. A ratio above 1 means that fedcore is ahead."""

from typing import Any

Row = dict[str, Any]
MIB = 2**20


def cost(name: str, ours: float, peer: float, unit: str) -> Row:
    """A row for a measure of which less is better."""
    return {"name": name, "ours": ours, "peer": peer, "unit": unit, "ratio": peer / ours}


def merit(name: str, ours: float, peer: float, unit: str) -> Row:
    """A row for a measure of which more is better."""
    return {"name": name, "ours": ours, "peer": peer, "unit": unit, "ratio": ours / peer}
