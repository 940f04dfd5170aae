import numpy as np
import pytest

from fedcore.analyses.evaluation.sanity_checks import check_outputs
from fedcore.analyses.evaluation.tasks import PredictionCounts
from fedcore.core.errors import InputError
from tests.harness import asynchronous
from tests.sites import model_of


class FakeFederation:
    def __init__(self, counts):
        self.counts = np.array(counts)

    def announce(self, stage):
        pass

    async def sum(self, key, task):
        return PredictionCounts(counts=self.counts)


@pytest.mark.parametrize(
    ("counts", "will_train", "message"),
    [
        ([[1, 9, 0], [9, 1, 0], [0, 0, 10]], True, 'outputs: {"a": 1, "b": 0, "c": 2}'),
        ([[10, 0, 0]] * 3, False, "which is chance"),
        ([[10, 0, 0]] * 3, True, ""),
        ([[10, 0, 0], [0, 10, 0], [10, 0, 0]], False, ""),  # it misses one class altogether
    ],
)
@asynchronous
async def test_swapped_classes_and_chance_stop_an_audit_but_a_weak_class_does_not(counts, will_train, message):
    said = ""
    try:
        await check_outputs(FakeFederation(counts), model_of(classes="abc"), will_train)
    except InputError as error:
        said = str(error)
    assert message in said
    assert bool(said) == bool(message)
