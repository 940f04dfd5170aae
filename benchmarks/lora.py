"""LoRA against full fine-tuning of a ViT: the bytes on a site's link in a round, and accuracy on fundus photographs."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.data import real_data
from benchmarks.rig import running
from benchmarks.rows import Row, cost, merit
from benchmarks.runs import experiment_of, run
from fedcore.spec.experiment import Experiment

FOLDER, SITES, ROUNDS = Path("build/lora"), 4, 3
MODEL = {"name": "timm:vit_small_patch16_224", "imageSize": 96}
RECIPES: dict[str, dict[str, Any]] = {"lora": {"lora": {}}, "full": {}}
FAST_LINK = 1e12  # bytes a second. The link is only there to count them.


def measure() -> Iterator[Row]:
    ours, full = (asyncio.run(_bytes_a_round(recipe)) for recipe in RECIPES.values())
    yield cost("lora/bytes", ours, full, "bytes to and from a site in a round")
    ours, full = (_accuracy(name) for name in RECIPES)
    yield merit("lora/accuracy", ours, full, "test accuracy")


async def _bytes_a_round(recipe: dict[str, Any]) -> float:
    """From the end of round 1, in which a site fetches the whole model, and with validation."""
    train = {"rounds": ROUNDS + 2, "localEpochs": 1, **recipe}
    experiment = Experiment.model_validate(experiment_of(model=MODEL, train=train, participation={"sites": 1}))
    async with running(experiment, workers=1, images=64, bytes_per_second=FAST_LINK) as rig:
        assert rig.link
        await rig.until_round(1)
        before = rig.link.carried
        await rig.until_round(1 + ROUNDS)
        return (rig.link.carried - before) / ROUNDS


def _accuracy(name: str) -> float:
    experiment = experiment_of(model=MODEL, train={"rounds": 5, "localEpochs": 1, **RECIPES[name]})
    return run(FOLDER / name, experiment, "--data", real_data("fundus"), "--sites", SITES)["test"]["accuracy"]
