"""How groups are formed and withheld, and when one counts as worse."""

from contextlib import nullcontext

import numpy as np
import pytest

from fedcore.analyses.census.groups import Grouping, agree, describe
from fedcore.analyses.evaluation.group_gaps import gaps
from fedcore.analyses.evaluation.groups import OF_VALUES, EvaluateGroups, GroupSums, by_group, group_sums, publishable
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.bus.codec import MalformedError
from fedcore.core.errors import InputError
from fedcore.data.manifest import Example
from fedcore.problems.cases import ClassCases
from fedcore.problems.patients import Moments
from tests.evaluation.cases import patients_of
from tests.evaluation.planted import Planted
from tests.harness import asynchronous
from tests.sites import model_of


def examples_with(column, values):
    return [Example(str(n), None, "a", str(n), "test", groups=((column, str(one)),)) for n, one in enumerate(values)]


def test_numbers_get_the_same_round_bands_at_every_site_whatever_the_strays():
    young, old = examples_with("age", [*range(21, 50), 999, "n/a"] * 3), examples_with("Age", range(45, 79))
    (grouping,) = agree([describe(young, None, 3), describe(old, None, 3)])
    assert grouping.names == ["under 40", "40 to under 60", "60 and over"]
    assert grouping.places(examples_with("AGE", [39.9, 40, "058Y", "60,5", "nan", "?"])).tolist() == [0, 1, 1, 2, 3, 3]


def test_a_site_names_no_value_that_too_few_patients_have_and_codes_are_not_binned():
    (column,) = describe(examples_with("stage", [1] * 3 + [2] * 5 + [4] * 2), None, 3).values()
    assert (column.values, column.span) == (["1", "2"], None)
    assert describe(examples_with("stage", [1] * 3), ["sex"], 3) == {}


@pytest.mark.parametrize(
    ("patients", "shown"),
    [([9, 5, 4, 0], [1, 1, 1]), ([9, 5, 2, 0], [1, 0, 0]), ([9, 5, 4, 1], [1, 1, 0]), ([9, 5, 2, 3], [1, 1, 0])],
)
def test_a_small_group_cannot_be_found_by_subtracting_the_others(patients, shown):
    grouping = Grouping(column="clinic", names=list("abc"))  # the last count is of the patients in none
    assert publishable([grouping], np.array(patients)[:, None], 3).tolist() == [*map(bool, shown), False]


def gaps_in(seed, images, harm=0.0):
    """Sex and four wards, drawn by patient. `harm` lowers the scores of ward 0's positives."""
    cases = patients_of(random := np.random.default_rng(seed), 300, images)
    values = np.c_[random.integers(0, 2, 300), random.integers(0, 4, 300)]
    of_patient = [Example("", None, "", "", "test", groups=(("sex", str(s)), ("ward", str(w)))) for s, w in values]
    logits = cases.logits - harm * np.outer((values[cases.patients, 1] == 0) * cases.labels, [0, 1])
    groupings = [Grouping(column="sex", names=["0", "1"]), Grouping(column="ward", names=list("0123"))]
    examples = [of_patient[patient] for patient in cases.patients]
    return gaps(
        by_group(groupings, group_sums(groupings, examples, ClassCases(logits, cases.labels, cases.patients), 1))
    )


@pytest.mark.parametrize("images", [1, 10])
def test_clean_data_raises_at_most_one_false_alarm_in_twenty_and_a_real_gap_is_found(images):
    assert sum(bool(gaps_in(seed, images)) for seed in range(100)) <= 5
    found = [{gap[:3] for gap in gaps_in(seed, images, harm=1.5)} for seed in range(20)]
    assert sum(("ward", "0", "sensitivity") in own for own in found) >= 18


@pytest.mark.parametrize(("sites", "images"), [("abc", 7), ("ab", 3)])
@asynchronous
async def test_a_group_that_is_small_at_a_site_counts_only_in_a_secure_sum(
    nats_server, tmp_path, monkeypatch, sites, images
):
    planted = Planted(monkeypatch, ["no", "yes"])
    for site in sites:
        for sex, patients in [("f", 12), ("m", 8), ("x", 3 if site == "a" else 2)]:
            for number in range(patients):
                planted.add(site, "test", number % 2, [[0, 1]], sex=sex)
    summary = await planted.evaluated(nats_server, tmp_path, "deployed")
    rare = summary["test"]["byGroup"]["sex"]["x"]
    assert (rare["images"], bool(planted.warnings)) == (images, sites == "ab")
    assert (rare["sensitivity"] is None) == ("sensitivity" in rare["whyNull"]) == (sites == "ab")
    assert summary["groups"]["sex"]["bySite"]["b"] == {"f": 12, "m": 0, "x": 0}


@asynchronous
async def test_a_group_that_is_withheld_to_hide_one_patient_has_figures_with_them(nats_server, tmp_path, monkeypatch):
    planted = Planted(monkeypatch, ["no", "yes"])
    for site in "abc":
        for number in range(14):
            planted.add(site, "test", number % 2, [[0, 1]], sex="f" if number < 6 else "m")
    planted.add("a", "test", 1, [[1, 0]])
    by_sex = (await planted.evaluated(nats_server, tmp_path, "deployed"))["test"]["byGroup"]["sex"]
    found = {name: (own["images"], own["sensitivity"]) for name, own in by_sex.items()}
    assert found == {"f": (None, None), "m": (24, 1), "f or not given": (19, 9 / 10)}


@asynchronous
async def test_a_column_that_no_site_has_is_refused_at_the_start(nats_server, tmp_path, monkeypatch):
    planted = Planted(monkeypatch, ["no", "yes"])
    for label in (0, 1):
        planted.add("a", "test", label, [[0, 1]], sex="f")
    with pytest.raises(InputError, match='groups names "age", which no site has'):
        await planted.evaluated(nats_server, tmp_path, "one owner", evaluation={"groups": ["sex", "age"]})


@pytest.mark.parametrize("field", Moments._fields)
def test_only_the_signed_sums_of_a_bias_may_be_negative(field):
    card = (model := model_of()).card.model_copy(update={"task": "regression"})
    test = Evaluate(model=model.model_copy(update={"card": card}), splits=[])
    task = EvaluateGroups(groupings=[Grouping(column="sex", names=["f"])], test=test)
    for place, figure in enumerate(OF_VALUES):
        moments = task.zero().moments.copy()
        moments[0, place, Moments._fields.index(field)] = -1
        has_sign = figure == "bias" and field in ("hits", "hits_by_trials")
        with nullcontext() if has_sign else pytest.raises(MalformedError):
            task.validate_reply(GroupSums(moments=moments))
