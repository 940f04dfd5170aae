"""Every command, flag, field and Python name of 0.1.0 still exists."""

import pytest

from fedcore.spec.train import TrainSpec
from tests.release.interface import KINDS
from tests.release.stored import recorded

A_STRATEGY = "spec.train.strategy: "  # the schema no longer lists them, as packages can add their own


@pytest.mark.parametrize("kind", KINDS)
def test_no_public_name_is_gone(kind):
    assert (then := {name for name in recorded("interface")[kind] if not name.startswith(A_STRATEGY)})
    assert then - set(KINDS[kind]()) == set()


def test_every_strategy_keeps_its_name():
    then = [name.removeprefix(A_STRATEGY) for name in recorded("interface")["Experiment"] if A_STRATEGY in name]
    assert len(then) == 8
    assert [TrainSpec(strategy=name).strategy for name in then] == then
