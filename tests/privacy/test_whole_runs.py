"""Every analysis under secure aggregation and under noise, against the same run without."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from opacus.accountants import RDPAccountant

from fedcore import api
from fedcore.analyses.concepts.dp_kmeans import AssignWithNoise, image_clip_norm
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.core.errors import InputError
from fedcore.data.manifest import Example
from fedcore.protocol.tasks import Noise
from fedcore.runs.folder import write_run_folder
from fedcore.runs.summary import summarise
from tests.commands import fedcore, summary_of, write_experiment
from tests.concepts.tiles import PLUGINS, colours_of
from tests.harness import experiment_of
from tests.privacy.conftest import PALETTES
from tests.sites import write_splits
from tests.standing import standing_hub

CONCEPTS = {"perClass": 4, "restarts": 1, "curated": 12, "cav": "averaged", "testImagesPerClass": 0}
# With plain SGD, rounding stays small. Adam would blow it up wherever a gradient is near 0.
TRAIN = {"rounds": 2, "localEpochs": 1, "optimizer": "sgd", "learningRate": 0.01, "mixedPrecision": False}
SPEC = {"model": {"name": "small_cnn"}, "train": TRAIN, "monitor": {"probeImages": 4}, "provenance": {"sampleSize": 2}}
SECURE = {"secureAggregation": True}


def test_a_secure_run_finds_what_a_plain_one_finds_and_has_no_sites_own_figures(run, tiled, tmp_path):
    results = [run(tiled, CONCEPTS, **SPEC, privacy=privacy) for privacy in ({}, SECURE)]
    for name, weights in results[0].model.weights.items():
        np.testing.assert_allclose(results[1].model.weights[name], weights, atol=1e-4)
    plain, secure = map(summarise, results)
    assert secure["test"]["confusion"] == plain["test"]["confusion"]
    assert secure["monitor"]["rounds"][-1]["deletionAuc"] == pytest.approx(
        plain["monitor"]["rounds"][-1]["deletionAuc"], abs=1e-3
    )
    assert len(secure["concepts"]) == 8
    for hidden, seen in zip(secure["concepts"], plain["concepts"], strict=True):
        assert (hidden["id"], hidden["images"]) == (seen["id"], sum(seen["support"].values()))
        assert hidden["effect"] == pytest.approx(seen["effect"], abs=1e-3)
        assert hidden["tcav"]["sensitivity"] == pytest.approx(seen["tcav"]["sensitivity"], abs=0.01)
        taught = [{row["site"]: row["score"] for row in concept["taughtBy"]} for concept in (hidden, seen)]
        assert taught[0] == pytest.approx(taught[1], rel=0.02, abs=1e-3)
        assert (hidden["support"], hidden["tcav"]["bySite"], hidden["tcav"]["localBySite"]) == (None, None, None)
    assert (secure["labels"], secure["test"]["bySite"], secure["monitor"]["rounds"][0]["bySite"]) == (None, None, None)
    assert secure["privacy"] == {"secureAggregation": True, "epsilon": None, "delta": None}

    write_run_folder(results[1], tmp_path)
    assert "Neither was looked for" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match='Give "fedcore trace" their --hub'):
        api.trace(tmp_path, np.zeros((8, 8), np.uint8))


def test_a_little_noise_leaves_the_concepts_and_much_takes_them_away(run, tiled):
    def findings(multiplier):
        spec = {"model": {"name": "small_cnn"}, "train": {"rounds": 1, "localEpochs": 1}}
        privacy = {"noiseMultiplier": 1, "clusterNoiseMultiplier": multiplier, "segmentsPerImage": 4}
        return run(tiled, CONCEPTS | {"perClass": 8}, **spec, privacy=privacy).findings

    little, much = findings(0.01), findings(1000)
    found = {(concept.partition("/")[0], colour) for concept, colour in colours_of(little.dictionary).items()}
    assert found == {(name, colour) for name, palette in PALETTES.items() for colour in palette}
    assert len(much.dictionary.ids) < 8
    assert any("of 16 concepts stood out from the noise" in warning for warning in much.warnings)


@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize("crowded", [False, True])
def test_one_patient_moves_the_cluster_sums_by_no_more_than_the_bound(monkeypatch, crowded, each):
    random, bound = np.random.default_rng(0), image_clip_norm(3)
    images, centroids = np.repeat(np.arange(6), 5), np.eye(5)[None]
    embeddings = np.eye(5)[np.zeros(30, int) if crowded else np.tile(np.arange(5), 6)] * random.uniform(1, 2, (30, 1))
    recipe = Recipe(spec={}, classes=["cat"], features=5, digests={})
    noise = Noise(level="record", multiplier=1, bound=bound)
    task = AssignWithNoise(
        recipe=recipe, centroids=centroids, live=np.ones((1, 5), bool), segments_per_image=3, noise=noise
    )

    def sums(rows):
        segments = SimpleNamespace(images=images[rows], classes=0 * images[rows], embeddings=embeddings[rows])
        segments.examples = [Example("", None, "cat", str(n), "train", patient=f"p{n // each}") for n in range(6)]
        monkeypatch.setattr("fedcore.analyses.concepts.dp_kmeans.ungrouped_collection_of", lambda *_: segments)
        return task.run(None).sums

    moves = [np.linalg.norm(sums(images >= 0) - sums(images // each != gone)) for gone in range(6 // each)]
    assert moves == pytest.approx([bound] * len(moves))


@pytest.mark.usefixtures("_plugins", "nats_server")
@pytest.mark.parametrize("level", ["record", "site"])
def test_epsilon_and_what_lies_outside_it_agree_with_the_sites_own_logs(tiled, tmp_path, level):
    privacy = {"noiseMultiplier": 1.5, "clusterNoiseMultiplier": 3, "level": level, "clip": 0.001}
    spec = SPEC | {"concepts": PLUGINS | CONCEPTS | {"perClass": 2}, "privacy": privacy}
    sites = [f"--site={site}={path}" for site, path in tiled.items()]
    printed = fedcore("run", write_experiment(tmp_path, **spec), *sites, "--out", out := tmp_path / "run")
    summary, accountant = summary_of(out), RDPAccountant()
    examples, found = summary["sites"]["a"]["train"], summary["privacy"]
    training = (1.5, 8 / examples, 2 * round(examples / 8)) if level == "record" else (1.5, 1.0, 2)
    accountant.history = [training, (3, 1.0, 4)]
    assert found["epsilon"] == pytest.approx(epsilon := accountant.get_epsilon(1e-5), rel=1e-9)
    assert all(f"ε = {epsilon:.2f}" in text for text in (printed.stdout, (out / "report.html").read_text()))
    assert summary["train"]["rounds"][0]["trainLoss"] is None

    sent = json.loads(fedcore("site", "audit", out / "private/sites/a", "--json").stdout)
    assert not {row["task"] for row in sent} & {"DifferentiateEffects", "DifferentiateMistakes", "WeighOwnEffects"}
    assert {row["kind"] for row in found["outsideBudget"]} == {row["kind"] for row in sent if not row["noise"]}
    if level == "record":
        assert f"ε = {epsilon:.2f}" in fedcore("site", "audit", out / "private/sites/a").stdout
    else:
        assert "void the run's ε" in fedcore("undo", out, "--site", "a", "--out", tmp_path / "no", status=2).stderr


@pytest.mark.usefixtures("nats_server")
def test_the_sites_answer_a_trace_as_the_hubs_own_ledger_would(tmp_path):
    holdings = {"a": {"cat": 8, "dog": 8}, "b": {"cat": 8, "dog": 8, "fox": 16}, "c": {"cat": 12}}
    data = [
        (site, write_splits(tmp_path / site / "pets", seed, train=own, val={"cat": 2}))
        for seed, (site, own) in enumerate(holdings.items())
    ]
    fox, spec = tmp_path / "b/pets/train/fox", {"train": TRAIN | {"rounds": 3}, "provenance": {}}
    with standing_hub(tmp_path / "hub", data, "--coordinators=1", "--consent=updates") as hub:
        for name, privacy in {"plain": {}, "secure": SECURE}.items():
            hub.submit(name, **spec, participation={"sites": 3, "fraction": 0.6}, privacy=privacy)
            hub.pull(name)
        (expected,) = api.trace(tmp_path / "plain", image := next(fox.iterdir()))
        (found,) = json.loads(hub.command("trace", tmp_path / "secure", image, "--json").stdout)
        assert [row["name"] for row in json.loads(hub.command("status", "--json").stdout)] == ["plain", "secure"]
    scores = {one.site: one.score for one in expected.sites}
    assert {row["site"]: row["score"] for row in found["sites"]} == pytest.approx(scores, rel=0.02, abs=1e-3)


@pytest.mark.parametrize(
    ("spec", "privacy", "words"),
    [
        ({"train": {"strategy": "krum"}}, SECURE, "needs each site's own update"),
        ({"train": {"strategy": "fedbuff"}}, SECURE, "needs each site's own update"),
        ({"train": {"personalize": "head"}}, SECURE, "each site's own layers"),
        ({"evaluation": {"heldOutSites": ["a"]}}, SECURE, "that site's own figures"),
        ({"train": {}, "provenance": {"keepRounds": 2}}, SECURE, "keeps each site's own updates"),
        ({"train": {"classWeights": True}}, {"noiseMultiplier": 1}, "weight of all the others"),
        ({"train": {"strategy": "median"}}, {"noiseMultiplier": 1, "level": "site"}, "needs the plain sum"),
        ({"concepts": {"perClass": "auto"}}, {"noiseMultiplier": 1}, "again for each number"),
        ({"monitor": {}}, {"noiseMultiplier": 1}, "this has neither"),
    ],
)
def test_what_cannot_be_private_is_refused_with_the_reason(spec, privacy, words):
    experiment_of(**spec)
    with pytest.raises(ValueError, match=words):
        experiment_of(**spec, privacy=privacy)
