"""Real replicas, as processes, share a site's segmentation and embedding."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fedcore.analyses.concepts.planning import NameModels
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation import jobs
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.core.errors import DataError
from fedcore.data.cache import Cache
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.local.processes import Processes, Program
from fedcore.protocol.gpu_queue import GpuQueue
from fedcore.protocol.site import Pool
from fedcore.site.config import InferenceSettings
from tests.commands import log_of, wait_until
from tests.harness import experiment_of
from tests.sites import site_at

SHARDS = 3


@pytest.fixture(scope="module", autouse=True)
def _small_shards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "SHARD_SIZE", 3)
        yield


@pytest.fixture(scope="module")
def photos(real_data, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("photos") / "church").mkdir()
    for path in sorted((real_data / "imagenet-nette5/church").iterdir())[:20]:
        shutil.copy(path, folder)
    return folder.parent


def recipe_of(**concepts):
    spec = experiment_of(concepts=concepts).spec.concepts
    return Recipe(spec=spec, classes=["church"], **NameModels(spec=spec).run(None).model_dump())


@pytest.fixture(scope="module")
def recipe():
    return recipe_of(segmenter="slic", imagesPerClass=3 * SHARDS, embedSize=28)


def pooled_site(photos, folder):
    freeze(scan(photos), folder)
    return replace(site_at(folder), cache=Cache(folder / "cache"), pool=Pool(GpuQueue(folder / "cache"), "float32"))


def start_replicas(processes, folder, count):
    InferenceSettings(cache=folder / "cache").write(settings := folder / "inference.json")
    for number in range(count):
        command = [sys.executable, "-m", "fedcore_services.inference.main", settings]
        processes.start(Program(f"replica-{number}", command))
    wait_until(lambda: len(log_of(folder, "replica", "joined the pool")) == count)


def forbid_models(patch):
    for model in ("Segmenter._segment", "Extractor._embedder"):
        patch.setattr(
            f"fedcore.analyses.concepts.segmentation.extraction.{model}",
            property(lambda _: pytest.fail("the worker did the pool's work")),
        )


@pytest.fixture(scope="module")
def of_one_replica(photos, recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    with Processes(folder / "logs") as processes, pytest.MonkeyPatch.context() as patch:
        forbid_models(patch)
        start_replicas(processes, folder, 1)
        with_sam2 = collection_of(pooled_site(photos, folder), recipe_of(imagesPerClass=1, pointsPerSide=4))
        assert len(with_sam2.embeddings)
        return collection_of(pooled_site(photos, folder), recipe).embeddings


def test_two_replicas_give_what_one_does_though_one_is_killed_in_mid_shard(
    photos, recipe, of_one_replica, tmp_path, monkeypatch
):
    forbid_models(monkeypatch)
    with ThreadPoolExecutor() as threads, Processes(tmp_path / "logs") as processes:
        start_replicas(processes, tmp_path, 2)
        collecting = threads.submit(collection_of, pooled_site(photos, tmp_path), recipe)
        wait_until(lambda: len(log_of(tmp_path, "replica", "claimed a shard")) >= 2)
        wait_until(lambda: any(tmp_path.glob("cache/v1/embeddings/*/*.npz")))
        processes.kill("replica-0")
        lost = log_of(tmp_path, "replica-0", "claimed a shard")[-1]["shard"]
        np.testing.assert_array_equal(collecting.result().embeddings, of_one_replica)
        assert lost in [line["shard"] for line in log_of(tmp_path, "replica-1", "claimed a shard")]
    assert len(of_one_replica) > 20
    assert not any(tmp_path.glob("cache/pool/v1/*/*"))


def test_with_no_replica_the_worker_does_the_work(photos, recipe, of_one_replica, tmp_path):
    np.testing.assert_array_equal(collection_of(pooled_site(photos, tmp_path), recipe).embeddings, of_one_replica)


def test_an_image_that_has_gone_is_named_by_the_worker(photos, recipe, tmp_path):
    site = pooled_site(shutil.copytree(photos, tmp_path / "photos"), tmp_path)
    shutil.rmtree(tmp_path / "photos/church")
    with Processes(tmp_path / "logs") as processes:
        start_replicas(processes, tmp_path, 1)
        with pytest.raises(DataError, match="has changed or gone"):
            collection_of(site, recipe)
        assert len(log_of(tmp_path, "replica", "left a shard to the worker")) == SHARDS
