"""Every built-in backbone on fundus, under a protocol short enough for a processor. It shows that each one learns.

A backbone whose ImageNet weights cannot be had starts from scratch, and its row says so.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.data import real_data
from benchmarks.runs import published, run
from fedcore.errors import InputError
from fedcore.models.weights import model_folder, own_copy
from fedcore.spec.classifiers import BUILT_IN

SIZE, SHORT = 64, {"rounds": 3, "localEpochs": 1, "batchSize": 16}


def measure() -> Iterator[dict[str, Any]]:
    for name, architecture in BUILT_IN.items():
        size, pretrained = max(SIZE, architecture.smallest_size), _can_be_had(architecture.weights)
        model = {"name": name, "pretrained": pretrained, "imageSize": size, "preprocessing": {}}
        experiment = published(model, SHORT, monitor=None)
        summary = run(Path("build/backbones", name), experiment, "--data", real_data("fundus"), "--sites", 4)
        score, chance = summary["test"]["macroF1"], 1 / len(summary["classes"])
        yield {
            "name": f"backbones/{name}",
            "ours": score,
            "peer": chance,
            "unit": "test macro-F1",
            "ratio": score / chance,
            "pretrained": pretrained,
            "imageSize": size,
        }


def _can_be_had(weights: str | None) -> bool:
    """torchvision's count only as a copy in FEDCORE_MODELS."""
    try:
        return bool(weights and (model_folder(weights) if weights.startswith("timm/") else own_copy(weights)))
    except InputError:
        return False
