"""Segmentation and embedding as shards that a site's pool shares. What a shard gives goes into the site's cache."""

import time
from collections.abc import Callable
from pathlib import Path

from fedcore.concepts.extraction import extractor_for
from fedcore.concepts.recipe import Recipe
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import Example
from fedcore.federation.board import Shard
from fedcore.federation.cache import Cache
from fedcore.federation.site import Pool, PoolPrecision, Site
from fedcore.files import write_whole
from fedcore.values import Value

IMAGES = 8  # in a shard
TICK = 0.2
JOB = "job.json"


class Job(Value):
    recipe: Recipe
    precision: PoolPrecision
    images_in_a_shard: int


def fill_cache(site: Site, pool: Pool, recipe: Recipe, examples: list[Example]) -> None:
    """While the pool has no replica, the worker takes shards itself."""
    job = Job(recipe=recipe, precision=pool.precision, images_in_a_shard=IMAGES)
    manifest, shards = site.data.manifest.model_copy(update={"examples": examples}), -(-len(examples) // IMAGES)

    def describe(folder: Path) -> None:
        freeze(manifest, folder)
        write_whole(folder / JOB, job.model_dump_json())

    with pool.board.posted(site.name, job.model_dump_json() + manifest.fingerprint(), shards, describe) as folder:
        while left := pool.board.unsettled(folder):
            site.progress(done := shards - len(left), shards)
            if pool.board.has_replicas():
                time.sleep(TICK)
            else:
                work_on(left[-1], site.cache, lambda: site.progress(done, shards))
                left[-1].settle()


def work_on(shard: Shard, cache: Cache, tick: Callable[[], None]) -> None:
    job, data = Job.model_validate_json((shard.job / JOB).read_text()), Dataset(shard.job)
    job.recipe.check_models()
    extractor = extractor_for(job.recipe.spec, job.precision)
    examples = data.manifest.examples[shard.number * job.images_in_a_shard :][: job.images_in_a_shard]
    for example in extractor.segmented(examples, data, cache):
        tick()
        if len(extractor.embeddings(example, data, cache)) and job.recipe.spec.reads_every_segment:
            extractor.image_text_vectors(example, data, cache)
