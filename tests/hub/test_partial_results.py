"""What `fedcore pull --so-far` gets from a run that has not been tested yet."""

import numpy as np
import pytest
from PIL import Image

from fedcore.analyses.evaluation.analysis import EvaluationAnalysis
from fedcore.bus.messages import EarlierSplits
from fedcore.hub.client import request_for
from fedcore.hub.partial_results import results_so_far
from fedcore.models.classifier import Continuing, Upload
from fedcore.pipeline.conduct import conduct
from fedcore.spec.privacy import Spend
from tests.harness import RUN, asynchronous, experiment_of, federation
from tests.sites import model_of


async def stop_before_the_test(*_):
    raise InterruptedError


def write_deep_images(folder):
    """Each 16-bit image is half 1000 and half 3000, so those are the ends of the intensity scale."""
    for split in ("train", "val", "test"):
        for name in ("bone", "fat"):
            (folder / split / name).mkdir(parents=True)
            for number in range(3):
                random = np.random.default_rng([number, *f"{split}{name}".encode()])
                values = random.permutation(np.repeat(np.uint16([1000, 3000]), 512)).reshape(32, 32)
                Image.fromarray(values).save(folder / split / name / f"{number}.png")
    return folder


@asynchronous
async def test_the_model_so_far_has_the_runs_intensity_scale_and_positive_class(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(EvaluationAnalysis, "run_in_context", stop_before_the_test)
    spec = {"model": {"name": "small_cnn"}, "train": {"rounds": 1, "localEpochs": 1}}
    experiment = experiment_of(**spec, evaluation={"positive": "bone"}).for_sites(1)
    async with federation(nats_server, tmp_path, {"a": write_deep_images(tmp_path / "data")}) as bed:
        with pytest.raises(InterruptedError):
            await conduct(bed.coordinator(experiment.spec), experiment)
        card = (await results_so_far(bed.hub, request_for(experiment, RUN))).model.card
    assert (card.imaging.scale is not None, card.rule.positive) == (True, card.classes.index("bone"))
    assert [card.imaging.scale.low, card.imaging.scale.high] == pytest.approx([1000, 3000], abs=4)


@asynchronous
async def test_the_privacy_spent_so_far_includes_the_earlier_runs(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(EvaluationAnalysis, "run_in_context", stop_before_the_test)
    model, spent = model_of(classes=("bone", "fat")), {"a": [Spend(noise_multiplier=2, sample_rate=0.5, steps=7)]}
    earlier = Continuing(run="first", spent=spent, splits=EarlierSplits(run=None, by_hash_alone=False), training=None)
    experiment = experiment_of(model={"name": "small_cnn", "weights": "model.safetensors"}).for_sites(1)
    async with federation(nats_server, tmp_path, {"a": write_deep_images(tmp_path / "data")}) as bed:
        upload = Upload(card=model.card, weights=model.weights, continuing=earlier)
        with pytest.raises(InterruptedError):
            await conduct(bed.coordinator(experiment.spec), experiment, upload)
        assert (await results_so_far(bed.hub, request_for(experiment, RUN))).spent == spent
