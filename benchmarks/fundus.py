"""The published protocol on four sites, against centralised training and each site alone.

To suit a processor, the model is ResNet-18 at 128 px.

evaluation.baselines would train those one after another. Here each is a run of its own, so that all cores are busy, and
its model is then audited at the four sites, on the same test and probe images as the federation's.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.data import by_site, real_data
from benchmarks.runs import linked, published, resnet_at, run
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan
from fedcore.local.cores import usable_cores

SITES, MODEL, FOLDER = 4, resnet_at(128), Path("build/fundus")


def measure() -> Iterator[dict[str, Any]]:
    data = real_data("fundus")
    shards = Sharding().partition(scan(data), SITES, seed=0)
    alone = {site: linked(shard, FOLDER / f"data-{site}") for site, shard in by_site(shards).items()}
    with ThreadPoolExecutor(usable_cores()) as pool:
        ours = pool.submit(run, FOLDER / "federated", published(MODEL), "--data", data, "--sites", SITES)
        centralised = pool.submit(_baseline, "centralised", data)
        lone = list(pool.map(_baseline, alone, alone.values()))
    for name, peers in {"centralised": [centralised.result()], "alone": lone}.items():
        score, scores = ours.result()["test"]["macroF1"], [peer["test"]["macroF1"] for peer in peers]
        yield {
            "name": f"fundus/{name}",
            "ours": score,
            "peer": fmean(scores),
            "unit": "test macro-F1",
            "ratio": score / fmean(scores),
            "peers": scores,
            "faithfulness": ours.result()["monitor"]["rounds"][ours.result()["train"]["bestRound"] - 1]["faithfulness"],
            "peerFaithfulness": [peer["monitor"]["rounds"][0]["faithfulness"] for peer in peers],
        }


def _baseline(name: str, images: Path) -> dict[str, Any]:
    run(FOLDER / name, published(MODEL, monitor=None), "--site", f"{name}={images}")
    audit = published()
    del audit["spec"]["train"]
    audit["spec"]["model"] = {
        "name": "resnet18",
        "imageSize": MODEL["imageSize"],
        "weights": f"{name}/model.safetensors",
    }
    return run(FOLDER / f"{name}-audit", audit, "--data", real_data("fundus"), "--sites", SITES)
