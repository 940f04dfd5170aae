"""A withheld patient cannot be worked out by subtracting another analysis's figures from the pooled ones."""

import pytest

from fedcore.analyses.evaluation.comparison import CompareRuns, compare_at_sites
from fedcore.models.classifier import Comparing
from fedcore.runs.comparison import sites_withheld_in
from tests.evaluation.planted import with_a_rare_class
from tests.harness import asynchronous


@pytest.mark.parametrize(("evaluation", "counted"), [({}, 1 + 4 + 5), ({"metrics": ["plugin:loss"]}, 4 + 5)])
@asynchronous
async def test_one_withheld_patient_counts_only_if_no_own_metric_is_summed_without_them(
    nats_server, tmp_path, monkeypatch, evaluation, counted
):
    planted = with_a_rare_class(monkeypatch, {"a": 1, "b": 4, "c": 5})
    test = (await planted.evaluated(nats_server, tmp_path, "deployed", evaluation=evaluation))["test"]
    assert test["byClass"]["rare"]["images"] == counted


@pytest.mark.parametrize(("withheld", "left_out", "asked"), [(1, ["b"], ["a", "c"]), (0, [], ["a", "b", "c"])])
@asynchronous
async def test_a_comparison_leaves_out_the_site_that_hides_a_withheld_patient(
    nats_server, tmp_path, monkeypatch, withheld, left_out, asked
):
    planted = with_a_rare_class(monkeypatch, {"a": withheld, "b": 4, "c": 5})
    assert sites_withheld_in([await planted.evaluated(nats_server, tmp_path / "run", "deployed")]) == left_out

    sites, model = [], planted.model()
    monkeypatch.setattr(CompareRuns, "run", lambda task, site: sites.append(site.name) or task.zero())
    comparing = Comparing(card=model.card, weights={}, runs=("aa", "bb"), left_out=left_out or None)
    async with planted.hub(nats_server, tmp_path / "comparison", "deployed") as fed:
        await compare_at_sites(fed.within("comparison"), planted.experiment.spec, comparing, model)
    assert sorted(sites) == asked
