"""Concepts and their provenance for several labels and for a number, on tiles whose colours decide the targets."""

import json
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from fedcore import api
from fedcore.analyses.concepts.dp_kmeans import AssignWithNoise, image_clip_norm
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.models.foundation.catalogue import digests_of
from fedcore.protocol.tasks import Noise
from fedcore.runs.folder import write_run_folder
from tests.concepts.tiles import COLOURS, PLUGINS, colours_of
from tests.harness import experiment_of
from tests.sites import site_at

PALETTE = ["red", "blue", "green", "black"]
TRAINED = {"model": {"name": "small_cnn"}, "train": {"rounds": 3, "localEpochs": 4}, "provenance": {"sampleSize": 2}}


def write_site(folder, columns, seed):
    """An image has the label of each colour that it shows, and scores 10 for each red tile and -10 for each blue."""
    random, rows = np.random.default_rng(seed), ["file,red,blue,score"]
    folder.mkdir()
    for number in range(80):
        tiles = random.choice(PALETTE, 4, p=[0.18, 0.18, 0.32, 0.32]).tolist()
        four = np.array([COLOURS[one] for one in tiles]) + random.normal(0, 10, (4, 3))
        pixels = four.reshape(2, 2, 3).repeat(16, axis=0).repeat(16, axis=1).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        reds, blues = tiles.count("red"), tiles.count("blue")
        rows.append(f"{number}.png,{int(reds > 0)},{int(blues > 0)},{10 * (reds - blues)}")
    (folder / "labels.csv").write_text("\n".join(rows))
    (folder / "data.yaml").write_text(json.dumps({"path": "labels.csv", "columns": columns}))
    return folder / "data.yaml"


@pytest.fixture
def effects(run, tmp_path):
    """Each concept's effect, by its class and its colour, and the run."""

    def of(columns):
        sites = {site: write_site(tmp_path / site, columns, seed) for seed, site in enumerate("ab")}
        results, found = run(sites, {"perClass": 4, "curated": 12}, **TRAINED), defaultdict(dict)
        colours = colours_of(results.findings.dictionary)
        for concept in results.findings.concepts:
            found[concept.label][colours[concept.id]] = concept.effect
        write_run_folder(results, tmp_path / "run")
        return found, api.Run(tmp_path / "run")

    return of


def test_each_labels_own_colour_has_its_largest_effect(effects):
    found, run = effects({"labels": ["red", "blue"]})
    assert {label: max(own, key=own.get) for label, own in found.items()} == {"red": "red", "blue": "blue"}
    assert all(concept["taughtBy"] for concept in run.summary["concepts"])
    assert (run.summary["shortcuts"], run.summary["suspects"]) == ([], [])


@pytest.mark.usefixtures("_plugins")
def test_one_patients_part_in_noisy_clustering_is_clipped_across_their_images_and_labels(tmp_path):
    manifest = scan(write_site(tmp_path / "data", {"labels": ["red", "blue"]}, 0))
    of_one = [example._replace(patient="the same", split="train") for example in manifest.examples]
    freeze(manifest.model_copy(update={"examples": of_one}), tmp_path)
    spec = experiment_of(concepts=PLUGINS).spec.concepts
    recipe = Recipe(spec=spec, classes=["blue", "red"], features=3, digests=digests_of(spec))
    noise = Noise(level="record", multiplier=1, bound=image_clip_norm(4))
    start = {"centroids": np.ones((2, 1, 3)), "live": np.ones((2, 1), bool)}
    sums = AssignWithNoise(recipe=recipe, **start, segments_per_image=4, noise=noise).run(site_at(tmp_path)).sums
    assert sums.any(axis=(1, 2)).all()
    assert np.linalg.norm(sums) == pytest.approx(noise.bound)


def test_red_raises_the_number_and_blue_lowers_it(effects):
    found, run = effects({"value": "score"})
    by_effect = sorted(found["score"], key=found["score"].get)
    assert (by_effect[0], by_effect[-1]) == ("blue", "red")
    assert any(finding.endswith("for a higher score.") for finding in run.findings)
    assert "one logit is" in run.report.read_text()
