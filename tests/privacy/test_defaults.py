"""What a hub sees of a run that says nothing about privacy, and what the sites' consent changes."""

from unittest.mock import Mock

import numpy as np
import pytest

from fedcore import api
from fedcore.analyses.census.protection import protected
from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.census.workflow import Census, add_new_sites
from fedcore.analyses.evaluation.workflow import evaluate_splits
from fedcore.core.errors import FedcoreError, InputError
from fedcore.federation.federation import JournalledFederation
from fedcore.federation.run import Run
from fedcore.local.uploads import undo_of
from fedcore.protocol.federation import Protection
from fedcore.runs.folder import write_run_folder
from fedcore.runs.summary import summarise
from tests.concepts.tiles import PLUGINS, colours_of, write_tiles
from tests.harness import asynchronous, eventually
from tests.privacy.hubs import BOTH, deployed, hub_of, masked, on_a_hub, run_at, unmasked
from tests.sites import model_of, train_task, write_splits

pytestmark = pytest.mark.usefixtures("_quick_redelivery")

BRIEF = {"rounds": 1, "localEpochs": 1, "optimizer": "sgd", "learningRate": 0.01, "mixedPrecision": False}
FEW = {"cat": 4, "dog": 4}
IMAGE = np.zeros((8, 8), np.uint8)
KEYS = {"AdvertiseRunKey"}
GRADIENTS = {"DifferentiateMistakes", "DifferentiateEffects"}
CONCEPTS = PLUGINS | {"perClass": 4, "restarts": 1, "curated": 12, "cav": "averaged", "testImagesPerClass": 0}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Each site calls some dogs cats, so the model makes mistakes."""
    root, sites = tmp_path_factory.mktemp("small"), {}
    for seed, site in enumerate("abc"):
        sites[site] = write_splits(root / site, seed, train=FEW, val={"cat": 4, "dog": 8}, test=FEW)
        for file in sorted(sites[site].glob("val/dog/*"))[:4]:
            file.rename(sites[site] / "val/cat" / f"dog-{file.name}")
    return sites


def tiled_sites(root, colour_at_c):
    palettes = {"cat": ["red", "blue"], "dog": ["green", "blue"]}
    own = {"a": palettes, "b": palettes, "c": palettes | {"cat": [colour_at_c, "blue"]}}
    return {site: write_tiles(root / site, own[site], 40, seed) for seed, site in enumerate(own)}


@pytest.mark.usefixtures("_plugins")
@pytest.mark.parametrize("colour_at_c", ["magenta", "red"], ids=["planted", "clean"])
@asynchronous(seconds=400)
async def test_totals_are_masked_while_figures_by_site_and_shortcuts_stay(nats_server, tmp_path, colour_at_c):
    sites, train = tiled_sites(tmp_path / "data", colour_at_c), {"rounds": 4, "learningRate": 0.003}
    monitor = {"probeImages": 3, "deletionSteps": 2}
    async with hub_of(nats_server, tmp_path, sites) as bed:
        results = await run_at(bed, on_a_hub(sites, train=train, monitor=monitor, concepts=CONCEPTS, provenance={}))
        hidden, seen = masked(bed), unmasked(bed)
    assert hidden >= {"Train", "Validate", "Examine", "AssignSegments", "FitCavs", "CountMistakes"}
    assert not hidden & seen
    assert not (hidden | seen) & GRADIENTS

    summary, colours = summarise(results), colours_of(results.findings.dictionary)
    for by_site in (summary["labels"], summary["test"]["bySite"], summary["monitor"]["rounds"][0]["bySite"]):
        assert list(by_site) == list(sites)
    assert all(list(concept["support"]) == list(sites) for concept in summary["concepts"])
    assert summary["privacy"]["secureSums"] == ["train", "clusters", "concepts"]
    found = {(colours[one["concept"]], one["site"]) for one in summary["shortcuts"]}
    assert found == ({("magenta", "c")} if colour_at_c == "magenta" else set())
    assert ("WeighOwnEffects" in seen) == bool(found)
    assert summary["suspects"] == []

    write_run_folder(results, out := tmp_path / "run")
    page = " ".join((out / "report.html").read_text().split())
    assert "were not traced to sites, as a, b, c did not consent to gradients" in page
    assert "taught it most" not in page
    assert "sites sent gradients" not in page


@pytest.mark.usefixtures("smooth_networks")
@asynchronous
async def test_masks_change_no_result_and_consent_brings_the_hubs_ledger_back(nats_server, tmp_path, small):
    experiment, results = on_a_hub(small, train=BRIEF | {"rounds": 3, "learningRate": 0.05}, provenance={}), {}
    for name, consents in {"some": {"a": BOTH, "b": BOTH}, "all": dict.fromkeys(small, BOTH)}.items():
        async with hub_of(nats_server, tmp_path / name, small, consents) as bed:
            results[name] = await run_at(bed, experiment)
            assert ("Train" in unmasked(bed)) == (name == "all")
            assert {"Validate", "DifferentiateMistakes"} <= masked(bed) - unmasked(bed)
            assert bool(GRADIENTS & {one.task for one in bed.sent_by("c")}) == (name == "all")
        write_run_folder(results[name], tmp_path / name / "run")
    for name, weights in results["all"].model.weights.items():
        np.testing.assert_allclose(results["some"].model.weights[name], weights, atol=1e-4)

    some, every = (summarise(results[name]) for name in ("some", "all"))
    assert (some["privacy"]["secureAggregation"], every["privacy"]["secureAggregation"]) == (True, False)
    assert every["provenance"]["notTraced"] == []
    assert "the examples of a, b alone, as c did not consent" in some["provenance"]["notTraced"][0]
    assert {row["site"] for row in some["provenance"]["responsibility"]} == set(small)

    assert len(api.trace(tmp_path / "all/run", IMAGE, round=3)[0].sites) == 3
    assert undo_of(tmp_path / "all/run", "a", 1)[1].undoing.site == "a"
    with pytest.raises(InputError, match='Give "fedcore trace" their --hub'):
        api.trace(tmp_path / "some/run", IMAGE)
    for refused in (lambda run: api.trace(run, IMAGE, round=3), lambda run: undo_of(run, "a", 1)):
        with pytest.raises(InputError, match="consent to single updates"):
            refused(tmp_path / "some/run")


@pytest.mark.parametrize(
    ("spec", "consent", "words"),
    [
        ({"train": BRIEF | {"strategy": "fedadam"}}, ["gradients"], "With fedadam that takes single updates"),
        ({"train": BRIEF, "privacy": {"noiseMultiplier": 1}}, BOTH, "with noise on none leaves"),
        ({"train": BRIEF, "privacy": {"secureAggregation": True}}, [], "a, b, c did not consent to gradients"),
    ],
    ids=["momentum", "noise", "strict"],
)
@asynchronous
async def test_a_run_goes_on_without_gradients_and_says_why(nats_server, tmp_path, small, spec, consent, words):
    async with hub_of(nats_server, tmp_path, small, dict.fromkeys(small, consent)) as bed:
        results = await run_at(bed, on_a_hub(small, **spec, provenance={}))
        assert not GRADIENTS & (masked(bed) | unmasked(bed))
    traced = summarise(results)["provenance"]
    assert traced["mistakes"]
    assert not any(mistake["sites"] for mistake in traced["mistakes"])
    write_run_folder(results, out := tmp_path / "run")
    assert words in (out / "report.html").read_text()
    if "fedadam" in words:
        with pytest.raises(InputError, match=words):
            api.trace(out, IMAGE)


@asynchronous
async def test_a_run_that_needs_consent_fails_before_round_1_and_resumes_with_it(nats_server, tmp_path, small):
    experiment = on_a_hub(small, train=BRIEF | {"strategy": "median"})
    async with hub_of(nats_server, tmp_path, small, {"a": ["updates"], "b": ["updates"], "c": ["gradients"]}) as bed:
        with pytest.raises(FedcoreError, match=r"c: Its owner has not consented.*--consent updates.*is median"):
            await run_at(bed, experiment)
        assert unmasked(bed) == {"CountImages", "RequireConsent"}
        await bed.stop("c")
        await bed.start("c", policy=deployed("updates"))
        results = await run_at(bed, experiment)
    assert results.training.history.rounds[0].attendance.counted == ["a", "b", "c"]


@asynchronous
async def test_with_a_quorum_it_goes_on_without_the_site_that_does_not_consent(nats_server, tmp_path, small):
    experiment = on_a_hub(small, {"quorum": 2}, train=BRIEF | {"compression": "float16"})
    async with hub_of(nats_server, tmp_path, small, {"a": ["updates"], "b": ["updates"]}) as bed:
        summary = summarise(await run_at(bed, experiment))
        assert {one.kind for one in bed.sent_by("c")} == {"census", "error"}
    assert list(summary["sites"]) == ["a", "b"]
    assert any("c: The run reads single updates" in warning for warning in summary["warnings"])


@asynchronous
async def test_a_site_that_does_not_say_its_part_is_named_and_not_taken_for_zero(nats_server, tmp_path, small):
    async with hub_of(nats_server, tmp_path, small, started="ab", consents=dict.fromkeys("ab", ("gradients",))) as bed:
        await bed.start("c", policy=deployed("gradients", mostQueries=0))
        traced = summarise(await run_at(bed, on_a_hub(small, train=BRIEF, provenance={})))["provenance"]
    assert "missing from the rankings. c: Its policy allows 0 queries" in traced["notTraced"][0]
    assert {row["site"] for row in traced["mistakes"][0]["sites"]} == {"a", "b"}
    assert not traced["mistakes"][0]["conclusive"]


@pytest.mark.parametrize(
    "spec",
    [
        {"train": BRIEF | {"rounds": 3, "strategy": "fedbuff"}, "provenance": {}},
        {"train": BRIEF | {"personalize": "head"}, "evaluation": {"heldOutSites": ["c"], "baselines": ["alone"]}},
    ],
    ids=["fedbuff", "personal layers, baselines and a held-out site"],
)
@asynchronous
async def test_with_consent_to_single_updates_other_totals_stay_masked(nats_server, tmp_path, small, spec):
    consents = dict.fromkeys("abc" if "provenance" in spec else "ab", ("updates",))
    async with hub_of(nats_server, tmp_path, small, consents) as bed:
        summary = summarise(await run_at(bed, on_a_hub(small, **spec)))
        assert ("Train" in masked(bed), "Validate" in masked(bed)) == (False, True)
    assert all(record["val"] for record in summary["train"]["rounds"])
    assert (list(summary["sites"]), summary["privacy"]["secureAggregation"]) == (list(small), False)


@asynchronous
async def test_two_sites_and_one_validator_need_no_consent(nats_server, tmp_path, small):
    sites = {site: small[site] for site in "ab"}
    async with hub_of(nats_server, tmp_path, sites) as bed:
        results = await run_at(bed, on_a_hub(sites, {"validators": 1}, train=BRIEF))
        analysed = {"Examine", "DescribeCaseMix", "CompareWithSites", "SumDescriptors", "CountDistances"}
        assert masked(bed) - {"CountScores"} == {"Train", *analysed}
        assert unmasked(bed) == KEYS | {"CountImages", "Validate", "SummariseScores"}
    assert results.training.history.rounds[0].val


@asynchronous
async def test_no_sites_histogram_of_scores_leaves_and_its_figures_stay_the_same(nats_server, tmp_path, small):
    async with hub_of(nats_server, tmp_path, small) as bed:
        fed, model = bed.coordinator(), model_of()
        hidden = await evaluate_splits(fed.under(Protection(masks_totals=True)), "hidden", model)
        assert (masked(bed), unmasked(bed)) == ({"Examine", "CountScores"}, KEYS | {"SummariseScores"})
        plain = await evaluate_splits(fed, "plain", model)
    assert hidden.by_site == {site: own.model_copy(update={"reliability": []}) for site, own in plain.by_site.items()}
    assert (hidden.images, hidden.classes) == (24, plain.classes)
    np.testing.assert_allclose(hidden.reliability, plain.reliability, atol=1e-5)


@asynchronous
async def test_a_site_refuses_a_hub_that_asks_for_its_update_without_masks(nats_server, tmp_path, small):
    async with hub_of(nats_server, tmp_path, small, {"a": ["updates"], "b": ["gradients"]}) as bed:
        assert list(await bed.coordinator(quorum=1).collect("s", train_task(model_of(), **BRIEF))) == ["a"]
        for site in "bc":
            assert [(one.kind, "not consented" in one.message) for one in bed.sent_by(site)] == [("error", True)]


@pytest.mark.parametrize(("needs_consent", "joined"), [(False, ["a", "b"]), (True, ["a"])])
@asynchronous
async def test_a_late_site_joins_a_run_without_masks_only_with_consent(
    nats_server, tmp_path, small, needs_consent, joined
):
    async with hub_of(nats_server, tmp_path, {site: small[site] for site in "ab"}, {"a": ["updates"]}) as bed:
        fed = bed.coordinator().under(Protection(needs_consent=needs_consent))
        await eventually(lambda: len(bed.run.candidates()) == 2)
        census = await add_new_sites(fed, Census(classes=list(FEW), sites={}))
    assert (list(census.sites), len(census.refused)) == (joined, 2 - len(joined))


class Asked(Exception):
    """In place of the round in which the sites are asked for their consent."""


@pytest.mark.parametrize(
    ("sites", "spec", "without_consent", "with_consent"),
    [
        (3, {}, "all", "all"),
        (2, {}, "all", "none"),
        (1, {}, "too few sites train", "none"),
        (3, {"provenance": {}}, "all", "totals"),
        (3, {"privacy": {"secureAggregation": False}}, "secureAggregation is false", "none"),
        (3, {"train": {"strategy": "fedbuff"}}, "is fedbuff", "totals"),
        (3, {"train": {"personalize": "head"}}, "own layers", "totals"),
        (3, {"evaluation": {"baselines": ["alone"]}}, "trains alone", "totals"),
        (3, {"participation": {"fraction": 0.3}}, "a higher participation.fraction", "totals"),
        (5, {"participation": {"quorum": 2}}, "all", "none"),
        (300, {}, "a lower participation.fraction", "totals"),
        (300, {"participation": {"fraction": 0.5}}, "all", "all"),
        (300, {"participation": {"fraction": 0.5}, "concepts": {}}, "participation.exclude", "none"),
    ],
)
@asynchronous
async def test_what_is_masked_and_what_needs_consent(monkeypatch, sites, spec, without_consent, with_consent):
    async def ask(self, key, task):
        raise Asked(task.reason)

    async def outcome(consents):
        held = Holdings(images={"train": FEW}, empty_classes=[], skipped=0, other_classes=[], consents=consents)
        census = Census(classes=list(FEW), sites={f"site-{number}": held for number in range(sites)})
        try:
            found = (
                await protected(JournalledFederation(Run("r", asked, Mock(), Mock())), census, asked, is_undo=False)
            ).protection
        except Asked as reason:
            return str(reason)
        assert found.needs_consent != found.masks_updates
        return {(True, True): "all", (True, False): "totals", (False, False): "none"}[
            found.masks_totals, found.masks_updates
        ]

    monkeypatch.setattr(JournalledFederation, "collect", ask)
    asked = on_a_hub(range(sites), **{"train": {}} | spec).spec
    bare = await outcome([])
    assert bare == "all" if without_consent == "all" else without_consent in bare
    assert await outcome(["updates"]) == with_consent
