"""Segmenting on a site's pool of GPUs: the worker posts a job, and each replica fills the cache for a shard of it."""

import time
from collections.abc import Callable
from pathlib import Path

from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.extraction import extractor_for
from fedcore.core.files import write_whole
from fedcore.core.values import Value
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import Example
from fedcore.protocol.gpu_queue import Shard
from fedcore.protocol.site import Pool, PoolPrecision, Site

SHARD_SIZE = 8  # images
TICK = 0.2  # seconds between polls of the pool's queue
JOB = "job.json"


class Job(Value):
    recipe: Recipe
    precision: PoolPrecision
    images_in_a_shard: int


def fill_cache(site: Site, pool: Pool, recipe: Recipe, examples: list[Example]) -> None:
    """Has the site's pool segment and embed the `examples`. While it has no replica, the worker takes shards itself."""
    job = Job(recipe=recipe, precision=pool.precision, images_in_a_shard=SHARD_SIZE)
    manifest, shards = site.data.manifest.model_copy(update={"examples": examples}), -(-len(examples) // SHARD_SIZE)

    def describe(folder: Path) -> None:
        freeze(manifest, folder)
        write_whole(folder / JOB, job.model_dump_json())

    with pool.queue.posted(site.name, job.model_dump_json() + manifest.fingerprint(), shards, describe) as folder:
        while left := pool.queue.unsettled(folder):
            site.progress(done := shards - len(left), shards)
            if pool.queue.has_replicas():
                time.sleep(TICK)
            else:
                work_on(left[-1], site.cache, lambda: site.progress(done, shards))
                left[-1].settle()


def work_on(shard: Shard, cache: Cache, tick: Callable[[], None]) -> None:
    job = Job.model_validate_json((shard.job / JOB).read_text())
    data = Dataset(shard.job).scaled(job.recipe.scale)
    job.recipe.check_models()
    extractor = extractor_for(job.recipe.spec, job.precision)
    examples = data.manifest.examples[shard.number * job.images_in_a_shard :][: job.images_in_a_shard]
    for example in extractor.extracted(examples, data, cache, job.recipe.spec.reads_every_segment):
        tick()
        extractor.embeddings(example, data, cache)
