"""The sites' one intensity scale for deep images: how it is agreed, and what leaves a site for it."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fedcore.analyses.census.intensity import BINS, FIRST_EDGES, CountIntensities, agree_on_scale
from fedcore.analyses.census.tasks import CountImages
from fedcore.analyses.census.workflow import census_of
from fedcore.analyses.concepts.planning import NameModels
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import embedded
from fedcore.analyses.concepts.segmentation.jobs import fill_cache
from fedcore.bus.codec import pack
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.intensity import DeepImage, IntensityScale
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.scanning import scan
from fedcore.protocol.gpu_queue import GpuQueue
from fedcore.protocol.site import Pool
from fedcore.protocol.sums import added
from fedcore.spec.concepts import ConceptSpec
from tests.concepts.conftest import _plugins  # noqa: F401
from tests.concepts.tiles import PLUGINS
from tests.harness import experiment_of
from tests.pictures import write_classes
from tests.sites import site_at

RAMP = np.linspace(0, 1, 100).reshape(10, 10)


class InProcess:
    """Adds up replies with no bus, and notes each step."""

    def __init__(self, sites):
        self.all, self.sites, self.steps = sites, list(sites), []

    def among(self, sites):
        self.sites = sites
        return self

    def announce(self, stage):
        pass

    async def sum(self, key, task):
        self.steps.append(task.task_name)
        return added(task.zero(), (task.run(self.all[name]) for name in self.sites))


def site_with_ranges(folder, train, val=(), least_patients=1):
    """Each range is a patient's image, whose second darkest and second lightest pixels are its ends."""
    for split, ranges in (("train", train), ("val", val), ("test", ())):
        (folder / split).mkdir(parents=True)
        for number, (low, high) in enumerate(ranges):
            values = low + (high - low) * RAMP
            values.flat[[0, 1, -2, -1]] = -1e15, low, high, 1e15 + number * 1e9  # a dead and a saturated pixel
            (place := folder / split / ("cat", "dog")[number % 2]).mkdir(exist_ok=True)
            Image.fromarray(values.astype(np.float32)).save(place / f"{number}.tif")
    freeze(scan(folder), run := folder.with_suffix(".run"))
    return replace(site_at(run), least_patients=least_patients)


def agreed(sites, **spec):
    spec = experiment_of(**{"train": {}} | spec).spec
    census = census_of({name: CountImages().run(site) for name, site in sites.items()}, {}, spec)
    return *asyncio.run(agree_on_scale(fed := InProcess(sites), census, spec)), fed.steps


def is_close(scale, low, high):
    """To half a grey level."""
    return [scale.low, scale.high] == pytest.approx([low, high], abs=(high - low) / 510)


@pytest.mark.parametrize(("offset", "unit"), [(-1000, 1), (0, 1e-9), (32768, 1), (3e9, 1e4)])
def test_the_scale_leaves_out_a_twentieth_of_the_patients_at_each_end_in_any_unit(tmp_path, offset, unit):
    ranges = offset + unit * np.random.default_rng(0).uniform([0, 1000], [300, 2500], (40, 2))
    ranges[0] = -1e12, 1e12  # a stray image
    sites = {name: site_with_ranges(tmp_path / name, part) for name, part in (("a", ranges[:9]), ("b", ranges[9:]))}
    scale, warning, _ = agreed(sites)
    assert is_close(scale, np.sort(ranges[:, 0])[2], np.sort(ranges[:, 1])[-3])
    assert warning is None


def test_a_small_object_on_a_blank_background_has_a_range():
    values = np.zeros((100, 100))
    values[0, :20] = 50
    assert DeepImage(values).robust_range() == (0, 50)
    assert DeepImage(values, padding=values == 50).robust_range() is None


def test_no_value_that_leaves_rests_on_fewer_patients_than_the_policy_allows(tmp_path):
    site = site_with_ranges(tmp_path / "a", [(0, high) for high in (10, 700, 20, 400, 30, 500, 40)], least_patients=3)
    reply = CountIntensities(edges=np.arange(BINS + 1) - 0.5).run(site)
    assert {high: count for high, count in enumerate(reply.highs.tolist()) if count} == {25: 4, 533: 3}
    reply = CountIntensities(edges=FIRST_EDGES).run(replace(site, least_patients=8))
    assert (reply.patients, reply.lows.any(), reply.highs.any()) == (0, False, False)


def test_differential_privacy_keeps_what_it_covers_out_of_the_scale(tmp_path):
    sites = {"a": site_with_ranges(tmp_path / "a", train=[(-500, 9000)] * 2, val=[(10, 200)] * 2)}
    scale, _, steps = agreed(sites, privacy={"noiseMultiplier": 1})
    assert is_close(scale, 10, 200)
    assert set(steps) == {"CountValidationIntensities"}
    scale, warning, steps = agreed(sites, privacy={"noiseMultiplier": 1, "level": "site"})
    assert (scale, steps) == (None, [])
    assert "intensityScale: [LOW, HIGH]" in warning


def test_sites_with_different_units_are_warned_of(tmp_path):
    sites = {name: site_with_ranges(tmp_path / name, [(0, top)] * 2) for name, top in (("a", 4095), ("b", 65535))}
    assert "50% of the patients are nearly black or white" in agreed(sites)[1]


@pytest.mark.parametrize(
    ("given", "scale"), [(["-160", "240"], IntensityScale(low=-160, high=240)), ("perImage", None)]
)
def test_the_experiments_own_scale_takes_no_step(tmp_path, given, scale):
    sites = {"a": site_with_ranges(tmp_path / "a", [(0, 100)] * 2)}
    assert agreed(sites, model={"preprocessing": {"intensityScale": given}}) == (scale, None, [])


@pytest.mark.parametrize("given", [["240", "-160"], ["0"], ["0", "inf"], "12", "auto"])
def test_a_scale_that_is_no_range_is_refused(given):
    with pytest.raises(ValueError, match="must be two rising numbers"):
        experiment_of(model={"preprocessing": {"intensityScale": given}})


def test_ordinary_images_take_no_step_and_their_model_is_stored_and_sent_as_before(tmp_path):
    freeze(manifest := scan(write_classes(tmp_path / "photos", {"cat": 4, "dog": 4})), tmp_path)
    assert agreed({"a": site_at(tmp_path)}) == (None, None, [])
    assert Dataset(tmp_path).pixel_key(example := manifest.examples[0]) == example.digest
    assert ResizeCrop(size=8).model_dump() == {"size": 8, "resize": (), "interpolation": "bilinear", "is_grey": False}
    assert b"scale" not in pack(ResizeCrop(size=8))


def test_no_cache_serves_one_scales_pixels_for_another(tmp_path):
    data = site_with_ranges(tmp_path / "a", [(0, 100)] * 2).data
    scales = [None, IntensityScale(low=0, high=255), IntensityScale(low=0, high=510)]
    assert len({data.scaled(scale).pixel_key(data.manifest.examples[0]) for scale in scales}) == 3
    rows = [data.labelled("train", ["cat"], ResizeCrop(size=10, scale=scale))[0] for scale in scales[1:]]
    assert [one[0, -1, -2, 0] for one in rows] == [100, 50]


@pytest.mark.usefixtures("_plugins")
def test_a_pool_embeds_on_the_models_scale(tmp_path, monkeypatch):
    site = site_with_ranges(tmp_path / "a", [(100, 100)])
    site = replace(site, pool=Pool(GpuQueue(tmp_path / "queue"), "float32"))
    spec, examples = ConceptSpec.model_validate(PLUGINS), site.data.examples("train")
    models = NameModels(spec=spec).run(site).model_dump()
    recipes = [
        Recipe(spec=spec, classes=["cat"], scale=IntensityScale(low=0, high=top), **models) for top in (102, 1020)
    ]
    for recipe in recipes:
        fill_cache(site, site.pool, recipe, examples)
    monkeypatch.delattr(Dataset, "image")  # so that only the cache can answer
    light, dark = (next(embedded(site, recipe, examples)) for recipe in recipes)
    assert light[1, 0] > 0 > dark[1, 0]  # the embedder gives a tile's mean, less mid-grey
