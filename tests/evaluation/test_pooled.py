"""Whole evaluations at several sites, against scikit-learn on the pooled predictions."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics as sklearn

from fedcore.analyses.evaluation.tasks import CountScores, Evaluate
from fedcore.analyses.evaluation.validation import Validation
from fedcore.core.errors import FedcoreError
from fedcore.privacy.secagg.tasks import AdvertiseKeys, PublicKeys
from fedcore.problems.scores import Scores
from fedcore.protocol.sums import Counts
from fedcore.runs.folder import write_run_folder
from fedcore.runs.report import findings_of
from tests.evaluation.planted import MODES, Planted, with_a_rare_class
from tests.harness import asynchronous
from tests.privacy.hubs import masked, unmasked


def expected(logits, labels):
    scores, predicted = softmax(logits, axis=1)[:, 1], logits.argmax(axis=1)
    return {
        "images": len(labels),
        "accuracy": sklearn.accuracy_score(labels, predicted),
        "sensitivity": sklearn.recall_score(labels, predicted),
        "specificity": sklearn.recall_score(labels, predicted, pos_label=0),
        "ppv": sklearn.precision_score(labels, predicted),
        "npv": sklearn.precision_score(labels, predicted, pos_label=0),
        "macroF1": sklearn.f1_score(labels, predicted, average="macro"),
        "weightedF1": sklearn.f1_score(labels, predicted, average="weighted"),
        "balancedAccuracy": sklearn.balanced_accuracy_score(labels, predicted),
        "loss": sklearn.log_loss(labels, scores),
        "auroc": sklearn.roc_auc_score(labels, scores),
        "averagePrecision": sklearn.average_precision_score(labels, scores),
    }


def assert_equal(found, logits, labels, names=None):
    truth = {name: value for name, value in expected(logits, labels).items() if not names or name in names}
    assert {name: found[name] for name in truth} == pytest.approx(truth, abs=1e-3)


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_every_figure_is_scikit_learns_pooled_by_site_and_by_group(nats_server, tmp_path, monkeypatch, mode):
    planted, random = Planted(monkeypatch, ["benign", "malignant"]), np.random.default_rng(0)
    for number in range(240):
        label, sex = number // 3 % 2, random.choice(["female", "male"])
        shift = -2.5 if label and sex == "male" else 0  # the model misses men's cancers
        margins = 3 * (label - 0.5) + shift + random.normal() + random.normal(size=random.integers(1, 4)) / 2
        site = "abc"[number % 3]
        age = random.integers(*{"a": (20, 60), "b": (30, 80), "c": (50, 80)}[site])
        planted.add(site, "test", label, np.c_[0 * margins, margins], sex=sex.upper() if site == "c" else sex, age=age)
    test = (summary := await planted.evaluated(nats_server, tmp_path, mode))["test"]

    logits, labels = planted.pooled("test")
    assert_equal(test, logits, labels)
    brier = sklearn.brier_score_loss(labels, softmax(logits, axis=1)[:, 1])
    assert test["calibration"]["brier"] == pytest.approx(brier, abs=1e-3)
    assert (test["positive"], test["patients"], planted.warnings) == ("malignant", 240, [])
    assert list(test["bySite"] or ()) == ([] if mode == "secure aggregation" else list("abc"))
    for site, own in (test["bySite"] or {}).items():
        assert_equal(own, *planted.pooled("test", lambda at, _, site=site: at == site))
    members = {
        ("sex", "male"): lambda _, one: dict(one.groups)["sex"].lower() == "male",
        ("age", "under 40"): lambda _, one: int(dict(one.groups)["age"]) < 40,
        ("age", "60 and over"): lambda _, one: int(dict(one.groups)["age"]) >= 60,
    }
    for (column, group), is_member in members.items():
        rates = ("images", "accuracy", "sensitivity", "specificity", "ppv", "npv")
        assert_equal(test["byGroup"][column][group], *planted.pooled("test", is_member), rates)
    assert summary["groups"]["sex"]["images"]["male"] == test["byGroup"]["sex"]["male"]["images"]
    (gap,) = [finding.sentence for finding in findings_of(summary) if finding.evidence == "groups"]
    assert gap.startswith("Where sex is male, sensitivity is")
    if mode != "one owner":
        assert masked(planted.bed) >= {"Examine", "CountScores", "SumInfluences", "EvaluateGroups"}
        assert not masked(planted.bed) & unmasked(planted.bed)


@pytest.mark.parametrize(("sexes", "kind"), [("fm", "groups-not-found"), ("f", "groups-untested")])
@asynchronous
async def test_groups_that_fare_alike_are_cleared_only_as_far_as_their_intervals_go(
    nats_server, tmp_path, monkeypatch, sexes, kind
):
    planted = Planted(monkeypatch, ["benign", "malignant"])
    for sex, patients in zip(sexes, (80, 20), strict=False):
        for number in range(patients):
            label, is_wrong = number % 2, number % 5 == 0
            planted.add("a", "test", label, [np.eye(2)[label ^ is_wrong]], sex=sex)
    summary = await planted.evaluated(nats_server, tmp_path, "one owner")
    (told,) = [finding for finding in findings_of(summary) if finding.evidence == "groups"]
    assert told.kind == kind
    if kind == "groups-not-found":
        lowest = binomtest(16, 20).proportion_ci(method="wilson").low
        assert told.sentence.endswith(f"accuracy is {lowest:.1%} where sex is m.")


def macro_f1_of(planted, split="test"):
    logits, labels = planted.pooled(split)
    return sklearn.f1_score(labels, logits.argmax(axis=1), average="macro")


@pytest.mark.parametrize("mode", ["deployed", "secure aggregation"])
@asynchronous
async def test_a_class_that_is_small_at_every_site_counts_in_the_pooled_figures(
    nats_server, tmp_path, monkeypatch, mode
):
    planted = with_a_rare_class(monkeypatch, dict(zip("abcdef", [1, 2, 2, 1, 2, 1], strict=True)))
    test = (await planted.evaluated(nats_server, tmp_path, mode))["test"]
    assert test["macroF1"] == pytest.approx(macro_f1_of(planted))
    assert (test["byClass"]["rare"]["images"], test["byClass"]["rare"]["sensitivity"]) == (9, 0)
    assert len(test["bySite"] or ()) == (6 if mode == "deployed" else 0)
    for own in (test["bySite"] or {}).values():
        assert (own["byClass"]["rare"]["images"], own["macroF1"]) == (0, None)
        assert "policy" in own["whyNull"]["macroF1"]


@asynchronous
async def test_one_sites_small_class_cannot_be_found_by_subtracting_the_sites(nats_server, tmp_path, monkeypatch):
    planted = with_a_rare_class(monkeypatch, {"a": 1, "b": 4, "c": 5})
    test = (await planted.evaluated(nats_server, tmp_path, "deployed"))["test"]
    assert test["macroF1"] == pytest.approx(macro_f1_of(planted))
    remainder = np.array(test["confusion"]) - sum(np.array(own["confusion"]) for own in test["bySite"].values())
    assert (list(test["bySite"]), remainder[2].sum()) == (["a", "c"], 1 + 4)
    assert "The figures of b are withheld" in test["whyNull"]["bySite"]
    assert "SummariseScores" not in {sent.task for sent in planted.bed.sent_by("b")}


@pytest.mark.parametrize(
    ("cases_by_site", "reason"),
    [({"a": 2, "b": 2}, "three sites or more"), ({"a": 1, "b": 1, "c": 0}, "rare, whose patients are too few")],
)
@asynchronous
async def test_a_class_that_cannot_be_hidden_leaves_no_macro_figure(
    nats_server, tmp_path, monkeypatch, cases_by_site, reason
):
    planted = with_a_rare_class(monkeypatch, cases_by_site)
    test = (summary := await planted.evaluated(nats_server, tmp_path, "deployed"))["test"]
    assert (test["byClass"]["rare"]["images"], "macroF1" in test["intervals"]) == (0, False)
    for name in ("macroF1", "balancedAccuracy", "sensitivity", "specificity", "auroc"):
        assert test[name] is None
        assert reason in test["whyNull"][name]
    assert any(reason in warning for warning in summary["warnings"])
    write_run_folder(planted.results, tmp_path / "run")
    assert "<dt>Test macro-F1</dt><dd>–</dd>" in (tmp_path / "run/report.html").read_text()


@asynchronous
async def test_small_classes_stay_masked_if_a_site_leaves_their_sum(nats_server, tmp_path, monkeypatch):
    planted, honest = with_a_rare_class(monkeypatch, dict.fromkeys("abc", 1)), Evaluate.run

    def fails_at_c(self, site) -> Scores:
        if site.name == "c":
            raise FedcoreError("It is closed for the night.")
        return honest(self, site)

    monkeypatch.setattr(Evaluate, "run", fails_at_c)
    summary = await planted.evaluated(nats_server, tmp_path, "deployed", participation={"quorum": 2})
    assert "test.pooled.unmask" not in [step["step"] for step in summary["steps"]]
    assert (summary["test"]["images"], summary["test"]["macroF1"]) == (24, None)
    assert summary["warnings"].count("The test figures leave out c, from which no reply counted.") == 1


@asynchronous
async def test_a_quorum_of_two_is_tested_without_its_small_classes(nats_server, tmp_path, monkeypatch):
    planted, honest = with_a_rare_class(monkeypatch, dict.fromkeys("abc", 1)), AdvertiseKeys.run

    def fails_at_c(self, site) -> PublicKeys:
        if site.name == "c" and self.session.startswith("test"):
            raise FedcoreError("It is closed for the night.")
        return honest(self, site)

    monkeypatch.setattr(AdvertiseKeys, "run", fails_at_c)
    test = (await planted.evaluated(nats_server, tmp_path, "deployed", participation={"quorum": 2}))["test"]
    assert (test["images"], test["macroF1"]) == (24, None)
    assert "a site was missing" in test["whyNull"]["macroF1"]


@pytest.mark.parametrize("has_auroc", [False, True])
@asynchronous
async def test_validation_counts_the_small_classes_too(nats_server, tmp_path, monkeypatch, has_auroc):
    planted = with_a_rare_class(monkeypatch, {"a": 1, "b": 2, "c": 1}, "val")
    async with planted.hub(nats_server, tmp_path, "deployed") as fed:
        validation = Validation(planted.model(), has_fixed_features=False, has_auroc=has_auroc)
        found, _ = await validation.run(fed, await validation.inclusion(fed, planted.census), "quorum")
    logits, labels = planted.pooled("val")
    assert found.macro_f1 == pytest.approx(macro_f1_of(planted, "val"))
    area = sklearn.roc_auc_score(labels, softmax(logits, axis=1), multi_class="ovr")
    assert found.auroc == (pytest.approx(area, abs=1e-3) if has_auroc else None)


@asynchronous
async def test_a_site_keeps_its_small_classes_out_of_plain_replies_and_sums_of_two(nats_server, tmp_path, monkeypatch):
    planted = with_a_rare_class(monkeypatch, dict.fromkeys("abc", 1))
    task = Evaluate(model=planted.model(), splits=["test"], small_classes=["rare"])
    monkeypatch.setattr("fedcore.federation.secagg.MIN_SITES_FOR_SMALL_GROUPS", 0)  # a hub that would ask anyway
    async with planted.hub(nats_server, tmp_path, "deployed") as fed:
        for asking in (lambda: fed.collect("plain", task), lambda: fed.among("ab").sum("two", task)):
            with pytest.raises(FedcoreError, match="only in a secure sum of 3 sites or more"):
                await asking()


@asynchronous
async def test_a_recount_that_lacks_a_site_stays_masked_and_the_report_says_so(nats_server, tmp_path, monkeypatch):
    planted, honest, random = Planted(monkeypatch, ["no", "yes"]), CountScores.run, np.random.default_rng(0)
    for number in range(60):
        planted.add("abc"[number % 3], "test", number % 2, [[0, 0.01 * random.normal()]])

    def fails_at_c(self, site) -> Counts:
        if site.name == "c":
            raise FedcoreError("It is closed for the night.")
        return honest(self, site)

    monkeypatch.setattr(CountScores, "run", fails_at_c)
    summary = await planted.evaluated(nats_server, tmp_path, "deployed", participation={"quorum": 2})
    steps = [step["step"] for step in summary["steps"]]
    assert ("test.ranks-1" in steps, "test.ranks-1.unmask" in steps, summary["test"]["images"]) == (True, False, 60)
    assert [warning[:42] for warning in planted.warnings] == ["AUROC and average precision may be off by "]
