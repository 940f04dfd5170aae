"""Whole evaluations of several labels, ordered classes and numbers at three sites, against scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as sklearn

from fedcore.runs.folder import write_run_folder
from fedcore.runs.report import findings_of
from tests.evaluation.planted import AGES, MODES, Planted
from tests.harness import asynchronous
from tests.privacy.hubs import masked, unmasked

LABELS = ["drusen", "glaucoma", "myopia"]


def assert_equal(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def of_labels(logits, marks, thresholds=0.5):
    scores = expit(logits)
    called = scores >= np.array(thresholds)
    return {
        "images": len(marks),
        "auroc": sklearn.roc_auc_score(marks, scores),
        "averagePrecision": sklearn.average_precision_score(marks, scores),
        "accuracy": sklearn.accuracy_score(marks, called),
        "macroF1": sklearn.f1_score(marks, called, average="macro"),
        "weightedF1": sklearn.f1_score(marks, called, average="weighted"),
        "sensitivity": sklearn.recall_score(marks, called, average="macro"),
        "specificity": sklearn.recall_score(1 - marks, ~called, average="macro"),
        "ppv": sklearn.precision_score(marks, called, average="macro"),
        "loss": sklearn.log_loss(marks.ravel(), scores.ravel()),
    }


def of_values(logits, true):
    predicted = AGES.in_units(logits[:, 0])
    return {
        "images": len(true),
        "mae": sklearn.mean_absolute_error(true, predicted),
        "bias": np.mean(predicted - true),
        "rmse": sklearn.root_mean_squared_error(true, predicted),
        "r2": sklearn.r2_score(true, predicted),
    }


def assert_equal_by_site(planted, test, mode, oracle):
    assert_equal(test, oracle(*planted.pooled("test")))
    assert list(test["bySite"] or ()) == ([] if mode == "secure aggregation" else list("abc"))
    for site, own in (test["bySite"] or {}).items():
        assert_equal(own, oracle(*planted.pooled("test", lambda at, _, site=site: at == site)))
    if mode != "one owner":
        assert "Examine" in masked(planted.bed) - unmasked(planted.bed)


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_several_labels_with_a_threshold_for_each(nats_server, tmp_path, monkeypatch, mode):
    planted, random = Planted(monkeypatch, LABELS, "multilabel"), np.random.default_rng(0)
    for number in range(360):
        marks, split = 1 * (random.random(3) < [0.5, 0.3, 0.3]), "val" if number < 120 else "test"
        rows = 2 * marks - 2 + random.normal(size=3) + random.normal(size=(random.integers(1, 3), 3)) / 2
        planted.add("abc"[number % 3], split, marks, rows, sex=random.choice(["f", "m"]))
    summary = await planted.evaluated(nats_server, tmp_path, mode, evaluation={"operatingPoint": {"sensitivity": 0.8}})
    test, thresholds = summary["test"], list(summary["decision"]["thresholds"].values())

    logits, marks = planted.pooled("val")
    for found, own in zip((expit(logits) >= thresholds).T, marks.T, strict=True):
        assert found[own == 1].sum() == np.ceil(0.8 * own.sum() - 1e-9)
    assert_equal_by_site(planted, test, mode, lambda *pooled: of_labels(*pooled, thresholds))
    logits, marks = planted.pooled("test")
    by_label = [test["byClass"][name]["auroc"] for name in LABELS]
    assert by_label == pytest.approx(sklearn.roc_auc_score(marks, logits, average=None), abs=1e-3)
    assert test["calibration"]["brier"] == pytest.approx(np.mean((expit(logits) - marks) ** 2), abs=1e-3)
    logits, marks = planted.pooled("test", lambda _, one: dict(one.groups)["sex"] == "f")
    micro = sklearn.recall_score(marks, expit(logits) >= thresholds, average="micro")
    assert test["byGroup"]["sex"]["f"]["sensitivity"] == pytest.approx(micro)
    assert {finding.evidence for finding in findings_of(summary) if finding.is_concern} <= {"decision"}


@pytest.mark.parametrize(("rare", "counts"), [({"a": 1, "b": 2, "c": 1}, True), ({"a": 1, "b": 0, "c": 1}, False)])
@asynchronous
async def test_a_label_that_is_small_at_each_site_counts_if_a_sum_hides_it(
    nats_server, tmp_path, monkeypatch, rare, counts
):
    planted = Planted(monkeypatch, LABELS, "multilabel")
    for site, patients in rare.items():
        for marks in [[1, 0, 0]] * 4 + [[0, 1, 0]] * 4 + [[0, 0, 0]] * 3 + [[1, 0, 1]] * patients:
            planted.add(site, "test", np.array(marks), [[4 * marks[0] - 2, 4 * marks[1] - 2, -2]])  # never myopia
        for marks in [[0, 0, 1], [0, 0, 0]] * 3:
            planted.add(site, "train", np.array(marks), [np.zeros(3)])
    test = (await planted.evaluated(nats_server, tmp_path, "deployed"))["test"]
    assert (test["images"], test["macroF1"]) == ((37, pytest.approx(2 / 3)) if counts else (33, None))
    assert counts or "myopia" in test["whyNull"]["auroc"]
    assert all(own["byClass"]["myopia"]["images"] == 0 for own in test["bySite"].values())


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_a_number_with_its_intervals_and_a_group_that_is_worse(nats_server, tmp_path, monkeypatch, mode):
    planted, random = Planted(monkeypatch, ["age"], "regression"), np.random.default_rng(0)
    for number in range(300):
        age, sex = float(random.integers(20, 80)), random.choice(["f", "m"])
        guesses = age + (9 if sex == "m" else 4) * random.normal() + random.normal(size=(random.integers(1, 4), 1))
        planted.add("abc"[number % 3], "val" if number < 99 else "test", age, AGES.standard(guesses), sex=sex)
    summary = await planted.evaluated(nats_server, tmp_path, mode, evaluation={"predictionSets": {}})
    test, half_width = summary["test"], summary["decision"]["halfWidth"]

    assert_equal_by_site(planted, test, mode, of_values)
    logits, true = planted.pooled("test")
    assert test["predictionSets"]["coverage"] == np.mean(np.abs(AGES.in_units(logits[:, 0]) - true) <= half_width)
    assert test["predictionSets"]["coverage"] == pytest.approx(0.9, abs=0.07)
    men = of_values(*planted.pooled("test", lambda _, one: dict(one.groups)["sex"] == "m"))
    assert_equal(test["byGroup"]["sex"]["m"], {name: men[name] for name in ("images", "mae", "bias")})
    (concern,) = [finding.sentence for finding in findings_of(summary) if finding.is_concern]
    assert concern.startswith(f"Where sex is m, mean absolute error is {men['mae']:.4g}, against")
    write_run_folder(planted.results, tmp_path / "run")
    assert f"<dt>Test RMSE</dt><dd>{test['rmse']:.4g}</dd>" in (tmp_path / "run/report.html").read_text()


@asynchronous
async def test_a_stray_value_fits_into_a_secure_sum(nats_server, tmp_path, monkeypatch):
    planted = Planted(monkeypatch, ["age"], "regression")
    for number in range(30):
        planted.add("abc"[number % 3], "test", 999_999.0 if number == 0 else 30.0 + number, [[0.0]])
    test = (await planted.evaluated(nats_server, tmp_path, "secure aggregation"))["test"]
    assert {name: test[name] for name in ("mae", "rmse")} == pytest.approx(
        {name: of_values(*planted.pooled("test"))[name] for name in ("mae", "rmse")}
    )


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_ordered_classes(nats_server, tmp_path, monkeypatch, mode):
    def of_grades(logits, true):
        predicted = logits.argmax(axis=1)
        return {
            "kappa": sklearn.cohen_kappa_score(true, predicted, weights="quadratic"),
            "mae": sklearn.mean_absolute_error(true, predicted),
            "accuracy": sklearn.accuracy_score(true, predicted),
        }

    planted, random = Planted(monkeypatch, ["0", "1", "2", "3"], "ordinal"), np.random.default_rng(0)
    for number in range(120):
        readings = (grade := number // 3 % 4) + random.normal(size=(2, 1))
        planted.add("abc"[number % 3], "test", grade, -((readings - np.arange(4)) ** 2))
    summary = await planted.evaluated(nats_server, tmp_path, mode, task="ordinal")
    assert_equal_by_site(planted, summary["test"], mode, of_grades)
