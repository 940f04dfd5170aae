"""The peak memory of the coordinator, its child and the broker with no training, against Flower's legacy server."""

from collections.abc import Iterator

from benchmarks.idle import idle_rounds
from benchmarks.peer import APPS, flower
from benchmarks.rows import MIB, Row, cost

ROUNDS = 3
FLOWERS_ROUNDS = {4: ROUNDS, 32: 1}  # by sites. With 32, its third round would not fit in 23 GB.


def measure() -> Iterator[Row]:
    for sites, rounds in FLOWERS_ROUNDS.items():
        ours = idle_rounds(sites, workers=4, rounds=ROUNDS)
        peer = flower(ours.shapes, "python", APPS / "legacy.py", sites, rounds).found["peak"]
        parts = {"coordinator": ours.coordinator / MIB, "broker": ours.broker / MIB}
        row = cost(f"server-memory/{sites}", max(sum(parts.values()), ours.loading / MIB), peer / MIB, "MiB")
        yield row | parts | {"loading": ours.loading / MIB, "secondsOfARound": ours.seconds}
