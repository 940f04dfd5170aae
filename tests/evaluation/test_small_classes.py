"""A withheld patient cannot be worked out by subtracting another analysis's figures from the pooled ones."""

import pytest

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
