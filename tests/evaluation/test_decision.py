"""The operating point, the temperature and the conformal threshold, as they are fitted on validation data."""

import asyncio
import math

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, recall_score, roc_curve

from fedcore.analyses.evaluation.fitting import fit_on, positive_in
from fedcore.analyses.evaluation.pooling import Pooled
from fedcore.analyses.evaluation.sanity_checks import check_task
from fedcore.analyses.evaluation.small_classes import Inclusion
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.core.errors import InputError
from fedcore.problems.cases import ClassCases
from fedcore.problems.scores import Scores
from fedcore.runs.folder import read_model, write_run_folder
from fedcore.spec.evaluation import EvaluationSpec
from fedcore.spec.loading import as_text, experiment_from
from tests.evaluation.cases import cases_of, patients_of
from tests.evaluation.planted import MODES, Planted
from tests.harness import asynchronous, experiment_of


class OneSite:
    """Answers each sum at once, so that a rule can be fitted hundreds of times."""

    async def sum_of_all(self, key, task):
        return task.run(None)


@pytest.fixture
def fit(monkeypatch):
    model = Planted(monkeypatch, ["no", "yes"]).model()

    def fitted(cases, **spec):
        def with_rule(test, site):
            return [], ClassCases(cases.logits, cases.labels, cases.patients, test.model.card.rule)

        monkeypatch.setattr(Evaluate, "cases", with_rule)
        scores, test = Scores.of(cases), Evaluate(model=model, splits=["val"])
        found, about = asyncio.run(fit_on(Pooled(OneSite(), "", test, scores, Inclusion([])), EvaluationSpec(**spec)))
        return found.card.rule, about.warnings

    return fitted


@pytest.mark.parametrize("scale", [1e-4, 1, 60])
@pytest.mark.parametrize("target", [{"sensitivity": 0.9}, {"sensitivity": 1}, {"specificity": 0.8}, {"specificity": 1}])
def test_the_threshold_is_the_tightest_that_meets_its_target(fit, target, scale):
    drawn = patients_of(np.random.default_rng(0), 150, 1)
    cases = cases_of(scale * drawn.logits, drawn.labels)
    predicted = fit(cases, operatingPoint=target)[0].labels(cases.probabilities)
    false, true, _ = roc_curve(cases.labels, cases.probabilities[:, 1], drop_intermediate=False)
    ((name, wanted),) = target.items()
    reachable = true if name == "sensitivity" else 1 - false
    reached = recall_score(cases.labels, predicted, pos_label=int(name == "sensitivity"))
    assert reached == pytest.approx(reachable[reachable >= wanted - 1e-9].min())


def test_the_temperature_undoes_overconfidence_and_faultless_data_does_not_make_the_model_certain(fit):
    margins = (random := np.random.default_rng(0)).normal(0, 2, 5000)
    labels = (random.random(5000) < expit(margins)).astype(int)
    best = minimize_scalar(lambda t: log_loss(labels, expit(3 * margins / t)), bounds=(1, 9), method="bounded").x
    assert fit(cases_of(np.c_[0 * margins, 3 * margins], labels), recalibrate=True)[0].temperature == pytest.approx(
        best, rel=0.005
    )
    faultless, _ = fit(cases_of(2 * np.eye(2)[labels[:18]], labels[:18]), recalibrate=True)
    assert expit(2 / faultless.temperature) == pytest.approx(1 - 1 / 20 / 2, abs=1e-3)  # the smoothed label


@pytest.mark.parametrize("images", [1, 10, 30])
def test_prediction_sets_cover_new_patients_at_their_stated_level(fit, images):
    new, shares = patients_of(np.random.default_rng(0), 20_000, 1), []
    for seed in range(1, 151):
        rule, _ = fit(patients_of(np.random.default_rng(seed), 60, images), predictionSets={"coverage": 0.9})
        shares.append(rule.sets(new.probabilities)[new.is_positive].mean())
    assert 0.89 <= np.mean(shares) <= 0.9 + 2 / 61  # the method's bounds, less three standard errors below


def test_too_few_validation_patients_give_full_sets_however_many_images_they_have(fit):
    rule, (warning,) = fit(cases := patients_of(np.random.default_rng(0), 8, 30), predictionSets={"coverage": 0.9})
    assert rule.sets(cases.probabilities).all()
    assert "90% coverage needs 9 validation patients, not 8" in warning


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_the_rule_is_fitted_on_validation_data_and_tested_and_stored(nats_server, tmp_path, monkeypatch, mode):
    planted, random = Planted(monkeypatch, ["benign", "malignant"]), np.random.default_rng(0)
    for number in range(180):
        margin = 5 * (random.normal() + 1.5 * (number % 2 - 0.5))
        planted.add("abc"[number % 3], "val" if number < 120 else "test", number % 2, [[0, margin]])
    asked = {"operatingPoint": {"sensitivity": 0.9}, "recalibrate": True, "predictionSets": {"coverage": 0.8}}
    summary = await planted.evaluated(nats_server, tmp_path, mode, evaluation=asked)
    write_run_folder(planted.results, tmp_path / "run")
    rule, (logits, labels) = read_model(tmp_path / "run").card.rule, planted.pooled("val")
    probabilities = softmax(logits / rule.temperature, axis=1)
    assert (probabilities[labels == 1, 1] >= rule.threshold).sum() == 54
    assert (probabilities[range(120), labels] >= rule.set_threshold).sum() == math.ceil(0.8 * 121)
    logits, labels = planted.pooled("test")
    probabilities, test = softmax(logits / rule.temperature, axis=1), summary["test"]
    assert test["specificity"] == pytest.approx(
        recall_score(labels, probabilities[:, 1] >= rule.threshold, pos_label=0)
    )
    assert test["loss"] == pytest.approx(log_loss(labels, probabilities), abs=1e-5)
    assert test["predictionSets"]["coverage"] == (probabilities[range(60), labels] >= rule.set_threshold).mean()
    assert summary["decision"]["validation"] == {"images": 120, "patients": 120}
    assert "threshold for a validation sensitivity of at least 90%" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("spec", "classes", "message"),
    [
        ({"positive": "malignent"}, ["benign", "malignant"], 'Did you mean "malignant"'),
        ({"positive": "a"}, list("abc"), "positive is for two classes, and the run has 3"),
        ({"operatingPoint": {"sensitivity": 0.9}}, list("abc"), "operatingPoint is for two classes"),
    ],
)
def test_settings_that_do_not_fit_the_classes_are_refused(monkeypatch, spec, classes, message):
    def check(card, asked):
        check_task(card, asked)
        positive_in(asked.evaluation, classes)

    with pytest.raises(InputError, match=message):
        check(Planted(monkeypatch, classes).model().card, experiment_of(evaluation=spec).spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"evaluation": {"operatingPoint": {}}}, "operatingPoint needs a target"),
        ({"evaluation": {"operatingPoint": {"sensitivity": 90}}}, "sensitivity must be less than or equal to 1"),
        ({"evaluation": {"operatingPoint": {"sensitivity": 0.9, "specificity": 0.9}}}, "one decides the other"),
        ({"evaluation": {"recalibrate": True}, "train": {"personalize": "head"}}, "recalibrate is fitted to one model"),
    ],
)
def test_an_experiment_with_an_impossible_rule_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        experiment_from(as_text({"metadata": {"name": "test"}, "spec": {"dataset": "data", **spec}}))
