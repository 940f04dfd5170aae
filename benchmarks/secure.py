"""What a secure sum costs, with four sites: against a plain round, and against Flower's SecAgg+."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.data import real_data
from benchmarks.idle import idle_rounds
from benchmarks.peer import APPS, flower
from benchmarks.rig import commits_in
from benchmarks.rows import Row, cost
from benchmarks.runs import published, resnet_at, run

SITES, FOLDER, UNIT = 4, Path("build/secure"), "s a round"
SMALL_SUMS = 60
ARMS = {"plain": {}, "secure": {"secureAggregation": True}}
PEERS = {
    "flower-in-memory": ["python", APPS / "secagg/secagg.py"],
    "flower": ["bash", APPS / "deploy.sh", APPS / "secagg"],
}


def measure() -> Iterator[Row]:
    yield from small_sums()
    plain, secure = (idle_rounds(SITES, workers=2, privacy=privacy) for privacy in ARMS.values())
    for name, command in PEERS.items():
        second_round = flower(secure.shapes, *command).found[-1]
        yield cost(f"secure/{name}", secure.summing, second_round, UNIT) | {"plain": plain.summing}
    without, with_masks = (_with_training(FOLDER / name, privacy) for name, privacy in ARMS.items())
    yield cost("secure/round", with_masks, without, UNIT)


def small_sums() -> Iterator[Row]:
    """Sums of `small_cnn`'s updates, which are about as large as a step of k-means."""

    def seconds(privacy: dict[str, Any], **participation: int) -> float:
        asked = {"model": {"name": "small_cnn"}, "participation": {"sites": SITES, **participation}, "privacy": privacy}
        return idle_rounds(SITES, workers=2, rounds=SMALL_SUMS, **asked).summing

    plain = seconds(ARMS["plain"])
    yield cost("secure/small", seconds(ARMS["secure"]), plain, "s a sum")
    yield cost("secure/small with a quorum", seconds(ARMS["secure"], quorum=SITES - 1), plain, "s a sum")


def _with_training(folder: Path, privacy: dict[str, Any]) -> float:
    """The second whole round on fundus, validation included. The first also decodes the images."""
    shutil.rmtree(folder, ignore_errors=True)
    experiment = published(
        resnet_at(128), {"rounds": 2, "localEpochs": 1}, monitor=None, evaluation=None, privacy=privacy
    )
    run(folder, experiment, "--data", real_data("fundus"), "--sites", SITES, threads=None)
    first, second = [at for step, at in commits_in(folder) if step == "train"]
    return second - first
