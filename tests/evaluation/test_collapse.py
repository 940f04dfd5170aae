"""A model that gives one answer is said to have collapsed, and a model that is only poor is not."""

import pytest

from fedcore.analyses.evaluation.headlines import collapse
from fedcore.runs.report import findings_of
from tests.evaluation.planted import Planted
from tests.harness import asynchronous


@pytest.mark.parametrize(
    ("confusion", "words"),
    [
        ([[0, 30], [0, 70]], 'calls all 100 test images "b"'),
        ([[60, 0], [39, 1]], 'calls 99 of the 100 test images "a"'),
        ([[980, 0], [10, 10]], None),  # a rare disease, of which it finds half
        ([[100, 0], [0, 0]], None),  # the test has one class
        ([[20, 30], [50, 0]], None),
    ],
)
def test_only_one_answer_for_all_classes_is_a_collapse(confusion, words):
    sentence = collapse({"confusion": confusion, "images": sum(map(sum, confusion))}, ["a", "b"], "images")
    assert words in sentence if words else sentence is None


@asynchronous
async def test_the_run_says_so_as_soon_as_it_has_tested_the_model(nats_server, tmp_path, monkeypatch):
    planted = Planted(monkeypatch, ["healthy", "ill"])
    for patient in range(40):
        planted.add("ab"[patient % 2], "test", patient % 3 // 2, [[1.0, 0.0]])
    first = findings_of(await planted.evaluated(nats_server, tmp_path, "one owner"))[0]
    assert (first.kind, first.is_concern) == ("collapse", True)
    assert planted.bed.run.status_line == f"Warning: {first.sentence}"
