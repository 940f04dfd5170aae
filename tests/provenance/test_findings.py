import math
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from fedcore.analyses.provenance.label_noise import has_domain_shift, mann_whitney, outliers
from fedcore.analyses.provenance.shortcuts import Power, concentration_p, concentration_p_in_groups, power_of_counts
from fedcore.models.networks import network_of
from fedcore.pipeline.conduct import conduct
from fedcore.runs.report import findings_of
from fedcore.runs.summary import summarise
from tests.harness import asynchronous, experiment_of, federation
from tests.pictures import write_classes
from tests.privacy.hubs import hub_of, masked, on_a_hub, run_at, unmasked
from tests.sites import model_of, write_splits

THREE = {"cat": 14, "dog": 14, "fox": 14}


def test_the_p_value_of_a_concept_at_one_site_is_that_of_drawing_its_images_there():
    support = {"a": 5, "b": 1, "c": 0}
    ways = math.comb(8, 5) * 16 + math.comb(8, 6)
    assert concentration_p(support, "a", {"a": 8, "b": 8, "c": 8}) == pytest.approx(ways / math.comb(24, 6))
    assert concentration_p(support, "a", {"a": 8, "b": 1, "c": 0}) > 0.9  # it simply has most of the class


def test_two_stray_groups_of_patients_count_as_two_draws_and_not_as_six():
    support, segmented = {"a": 6, "b": 0, "c": 0}, dict.fromkeys("abc", 27)
    assert concentration_p_in_groups(support, "a", segmented, dict.fromkeys("abc", 3)) == pytest.approx(9 / 27 * 8 / 26)
    assert concentration_p_in_groups(support, "a", segmented, dict.fromkeys("abc", 1)) == concentration_p(
        support, "a", segmented
    )


def test_the_counts_have_power_only_where_a_class_is_common_at_a_site_and_elsewhere():
    images = {"a": {"cat": 40, "dog": 40, "fox": 4}, "b": {"cat": 40, "fox": 40}}
    census = SimpleNamespace(
        sites={site: SimpleNamespace(images={"train": own}, least_group=3) for site, own in images.items()}
    )
    recipe = SimpleNamespace(spec=SimpleNamespace(images_per_class=30))
    concepts = [SimpleNamespace(label=label) for label in THREE]
    findings = SimpleNamespace(concepts=concepts, dictionary=SimpleNamespace(recipe=recipe))
    assert power_of_counts(findings, census, experiment_of().spec) == Power(pairs=5, with_power=2)  # the cats


def test_a_sites_mann_whitney_statistic_is_the_area_under_the_roc_curve_against_the_others():
    random = np.random.default_rng(0)
    values = {"a": random.integers(0, 6, 30), "b": random.integers(2, 9, 20), "c": random.integers(2, 9, 25)}
    histograms = {site: np.bincount(own, minlength=9) for site, own in values.items()}
    likeness, p = mann_whitney(histograms, "a")
    assert likeness == pytest.approx(roc_auc_score(np.arange(75) >= 30, np.concatenate(list(values.values()))))
    assert p < 0.001 < mann_whitney(histograms, "b")[1]
    assert mann_whitney({"a": histograms["a"]}, "a")[1] == mann_whitney(histograms, "absent")[1] == 1


def test_testing_every_site_raises_a_false_alarm_no_more_often_than_its_level():
    """All 8 sites draw from one distribution. Uncorrected, 80 tests at 1% would often name one."""
    random, leads, sites = np.random.default_rng(0), [(0, 1)] * 10, list("abcdefgh")
    alarms = 0
    for _ in range(40):
        histograms = {site: random.multinomial(20, np.full(16, 1 / 16), len(leads)) for site in sites}
        alarms += bool(outliers(leads, histograms, [sites] * len(leads)))
    assert alarms <= 2  # three of 40 have a chance below 1% at that level


@pytest.mark.parametrize(("shift_of_its_dogs", "is_cleared"), [(0, False), (4, True)], ids=["labels", "camera"])
def test_a_site_is_cleared_if_all_its_images_lean_one_way(shift_of_its_dogs, is_cleared):
    """At c, foxes look more like dogs than elsewhere. Under another camera, its dogs do too."""
    leads, usual = [(0, 1), (1, 0)], np.bincount(np.repeat([5, 6, 7, 8], 10), minlength=16)
    histograms = {
        "a": [usual, usual],
        "b": [usual, usual],
        "c": [np.roll(usual, -4), np.roll(usual, shift_of_its_dogs)],
    }
    found = outliers(leads, histograms, [list(histograms)] * 2)
    assert "c" in [suspect.site for suspect in found]
    assert [one.site for one in found if not has_domain_shift(one, leads, histograms)] == ([] if is_cleared else ["c"])


def with_dogs_called_foxes(tmp_path, flipped):
    sites = {name: write_splits(tmp_path / name, seed, train=THREE, val=THREE) for seed, name in enumerate("ab")}
    sites["c"] = write_splits(tmp_path / "c", 2, train={"cat": 8, "fox": 4}, val={"fox": 2})
    for seed, (split, count) in enumerate({"train": flipped, "val": 20}.items(), 20):
        for file in write_classes(tmp_path / split, {"dog": count}, seed=seed).glob("dog/*"):
            file.rename(sites["c"] / split / "fox" / file.name)
    return sites


@pytest.mark.parametrize("flipped", [10, 90], ids=["outvoted", "outvoting"])
@asynchronous
async def test_wrong_labels_are_found_on_a_hub_whose_sites_consent_to_nothing(nats_server, tmp_path, flipped):
    sites = with_dogs_called_foxes(tmp_path, flipped)
    async with hub_of(nats_server, tmp_path, sites) as bed:
        summary = summarise(await run_at(bed, on_a_hub(sites, train={"rounds": 4}, provenance={})))
        assert "DifferentiateMistakes" not in masked(bed) | unmasked(bed)
    assert [(one["site"], one["class"], one["takenFor"]) for one in summary["suspects"]] == [("c", "dog", "fox")]


@pytest.mark.parametrize("flipped", [10, 90], ids=["outvoted", "outvoting"])
@asynchronous
async def test_a_site_that_calls_its_dogs_foxes_is_named(nats_server, tmp_path, flipped):
    sites = with_dogs_called_foxes(tmp_path, flipped)
    train = {"rounds": 4, "logitAdjustment": False}  # with it, a site of nearly one class outvotes nobody
    experiment = experiment_of(model={"name": "small_cnn"}, train=train, provenance={}).for_sites(3)
    async with federation(nats_server, tmp_path, sites) as bed:
        summary = summarise(await conduct(bed.coordinator(experiment.spec), experiment))
    mistake, first = summary["provenance"]["mistakes"][0], summary["provenance"]["responsibility"][0]
    assert (mistake["class"], mistake["takenFor"]) == (("fox", "dog") if flipped == 10 else ("dog", "fox"))
    for found in (*summary["suspects"], first):
        assert (found["site"], found["class"], found["takenFor"]) == ("c", "dog", "fox")
    assert len(summary["suspects"]) == 1


@pytest.mark.parametrize("tint", [0, 12], ids=["one camera", "another camera at b"])
@asynchronous
async def test_a_site_is_named_only_if_the_other_classes_look_alike_everywhere(nats_server, tmp_path, tint):
    sites = with_dogs_called_foxes(tmp_path, 90)
    write_classes(sites["a"] / "test", THREE, seed=30)
    for file in sites["b"].rglob("*.png"):
        Image.open(file).point(lambda value: min(255, value + tint)).save(file)
    experiment = experiment_of(model={"name": "small_cnn"}, train={"rounds": 4}, provenance={}).for_sites(3)
    async with federation(nats_server, tmp_path, sites) as bed:
        summary = summarise(await conduct(bed.coordinator(experiment.spec), experiment))
    assert summary["confounding"]["looks"] == "different"  # wrong labels alone do that
    assert [one["site"] for one in summary["suspects"]] == ([] if tint else ["c"])
    assert ("labels-untested" in {finding.kind for finding in findings_of(summary)}) is bool(tint)


@asynchronous
async def test_a_concepts_teachers_add_up_to_the_change_in_its_effect(nats_server, tmp_path):
    few = {"cat": 3, "dog": 3}
    sites = {name: write_splits(tmp_path / name, seed, train=few) for seed, name in enumerate("ab")}
    concepts = {"segmenter": "slic", "perClass": 1, "restarts": 1, "embedSize": 28, "named": 0}
    spec = {
        "model": {"name": "small_cnn"},
        "train": {"rounds": 6, "localEpochs": 3},
        "concepts": concepts,
        "provenance": {},
    }
    experiment = experiment_of(**spec).for_sites(2)
    async with federation(nats_server, tmp_path, sites) as bed:
        summary = summarise(await conduct(bed.coordinator(experiment.spec), experiment))
    untrained = network_of(model_of()).logits(np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8))
    assert np.ptp(untrained, axis=0).max() < 0.01  # so every effect began near 0
    assert max(concept["effect"] for concept in summary["concepts"]) > 0.5
    for concept in summary["concepts"]:
        assert sum(row["score"] for row in concept["taughtBy"]) == pytest.approx(concept["effect"], abs=0.07, rel=0.05)
    assert summary["shortcuts"] == summary["suspects"] == []
    assert {"shortcut-untested", "labels-untested"} <= {one.kind for one in findings_of(summary)}  # of three images
