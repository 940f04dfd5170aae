"""Every built-in backbone on fundus, under a protocol short enough for a processor. It shows that each one learns.

A backbone whose ImageNet weights cannot be had starts from scratch, and its row says so.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.data import by_site, real_data
from benchmarks.runs import linked, published, run
from fedcore.core.errors import InputError
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan
from fedcore.local.cores import usable_cores
from fedcore.models.download import model_folder, own_copy
from fedcore.spec.model import BUILT_IN

SIZE, SHORT = 64, {"rounds": 3, "localEpochs": 1, "batchSize": 16}
SLOW_STARTERS, LONGER = ["efficientnet_b3", "efficientnet_b3_rca"], 10  # from scratch, three rounds teach them nothing
FOLDER = Path("build/backbones")


def measure() -> Iterator[dict[str, Any]]:
    shards = Sharding().partition(scan(real_data("fundus")), 4, seed=0)[:2]
    sites = [f"--site={site}={linked(shard, FOLDER / f'data-{site}')}" for site, shard in by_site(shards).items()]
    with ThreadPoolExecutor(usable_cores()) as pool:
        yield from pool.map(partial(_row, sites=sites), reversed(BUILT_IN))
        yield from pool.map(partial(_row, sites=sites, rounds=LONGER), SLOW_STARTERS)


def _row(name: str, sites: list[str], rounds: int | None = None) -> dict[str, Any]:
    size, pretrained = max(SIZE, BUILT_IN[name].smallest_size), _has_weights(BUILT_IN[name].weights)
    model = {"name": name, "pretrained": pretrained, "imageSize": size, "preprocessing": {}}
    row, train = (f"{name}-{rounds}", SHORT | {"rounds": rounds}) if rounds else (name, SHORT)
    summary = run(FOLDER / row, published(model, train, monitor=None), *sites)
    score, chance = summary["test"]["macroF1"], 1 / len(summary["classes"])
    figures = {"ours": score, "peer": chance, "unit": "test macro-F1", "ratio": score / chance}
    return {"name": f"backbones/{row}", **figures, "pretrained": pretrained, "imageSize": size}


def _has_weights(weights: str | None) -> bool:
    """Whether the pretrained weights are available. torchvision's count only if they are copied to FEDCORE_MODELS."""
    try:
        return bool(weights and (model_folder(weights) if weights.startswith("timm/") else own_copy(weights)))
    except InputError:
        return False
