"""Training over several processes, which stand for a site's GPUs, against the same training in one."""

import numpy as np
import psutil
import pytest

from fedcore.analyses.training import replicas
from fedcore.analyses.training.replicas import replicas_for
from fedcore.core.errors import FedcoreError
from fedcore.models.gpus import Gpus
from fedcore.models.networks import Network
from tests.sites import model_of, site_at, site_with, train_task

RECIPE = {"optimizer": "sgd", "learningRate": 0.01, "mixedPrecision": False, "batchSize": 5, "localEpochs": 2}


@pytest.fixture
def on(monkeypatch):
    """Sets the number of replicas."""
    yield lambda size: monkeypatch.setattr("fedcore.analyses.training.local_trainer.replicas_for", lambda *_: size)
    while replicas._IDLE:
        replicas._IDLE.pop().stop()


def without_dropout():
    """Each replica would drop other units."""
    model = model_of("resnet18", imageSize=40)
    card = model.card.model_copy(update={"head": "original"})
    return model.model_copy(update={"card": card, "weights": Network(card).weights()})


def children():
    return [child for child in psutil.Process().children() if "import serve" in " ".join(child.cmdline())]


def test_two_replicas_make_the_update_of_one_and_serve_round_after_round(tmp_path, on):
    model, _ = without_dropout(), site_with(tmp_path, train={"cat": 7, "dog": 3})
    for recipe in ({"classWeights": True}, {"strategy": "fedprox", "proximalMu": 1, "freezeBatchNorm": True}):
        task = train_task(model, **RECIPE | {"localEpochs": 1, "learningRate": 1e-4} | recipe)
        on(1)
        alone = task.run(site_at(tmp_path))
        on(2)
        together = task.run(site_at(tmp_path))
        assert together.loss == pytest.approx(alone.loss, rel=1e-3)
        for part in ("change", "statistics"):
            one, two = (np.concatenate([[0], *map(np.ravel, getattr(own, part).values())]) for own in (alone, together))
            assert np.linalg.norm(two - one) <= 0.01 * np.linalg.norm(one)
        (child,) = children()
        assert {link.laddr.ip for link in child.net_connections()} == {"127.0.0.1"}


def test_a_replica_that_dies_fails_the_round_and_is_replaced_in_the_next(tmp_path, on):
    task, _ = train_task(model_of(), **RECIPE), site_with(tmp_path, train={"cat": 5, "dog": 5})
    on(2)
    undisturbed = task.run(site_at(tmp_path))

    def kill(done, total):
        if done == 1:
            children()[0].kill()

    with pytest.raises(FedcoreError, match="other GPUs"):
        task.run(site_at(tmp_path, progress=kill))
    assert not children()
    again = task.run(site_at(tmp_path))
    assert all((again.change[name] == array).all() for name, array in undisturbed.change.items())


@pytest.mark.parametrize(("gpus", "batch", "used"), [(0, 64, 1), (1, 64, 1), (4, 8, 1), (4, 16, 2), (4, 256, 4)])
def test_a_batch_is_shared_among_as_many_gpus_as_get_eight_examples(monkeypatch, gpus, batch, used):
    monkeypatch.setattr(replicas, "find_gpus", lambda: Gpus(dict.fromkeys(range(gpus), "H100")))
    assert replicas_for(model_of().card, batch) == used
