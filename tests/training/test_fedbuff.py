import math

import numpy as np
import pytest

from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.training.strategies import fedbuff
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Update
from fedcore.models.factory import starting_classifier
from fedcore.models.tensor_files import weights_digest
from fedcore.protocol.site import seeded
from fedcore.protocol.sums import Sum
from tests import sites
from tests.harness import RUN, asynchronous, experiment_of, federation
from tests.pictures import write_classes


def test_a_flush_weighs_by_staleness_and_not_by_size_and_no_variance_turns_negative():
    def weights(w, variance):
        return {"w": np.array(w, np.float32), "n.running_var": np.array([variance], np.float32), "n.count": np.array(7)}

    old, now = weights([0, 0, 0], 1), weights([1, 1, 1], 0.125)
    running = Sum(Update.zero(now, parts := Trainable(parameters=["w"], statistics=["n.running_var"])))
    for update, staleness in [
        (Update.between(now, weights([5, 1, 1], 0.125), parts, 1000, loss=0), 0),
        (Update.between(old, weights([0, 4, 0], 0.5), parts, 10, loss=0), 3),
    ]:
        running.add(update, fedbuff.weight_of(update, staleness))
    end = fedbuff.flushed(now, running.total(), updates=2, server_rate=3)
    assert end["w"].tolist() == pytest.approx([1 + 3 * 4 / 2, 1 + 3 * 0.5 * 4 / 2, 1])
    assert end["n.running_var"].item() == pytest.approx((0.125 + 0.5 * 0.5) / 1.5)
    assert end["n.count"] == 7


@asynchronous
async def test_fedbuff_over_the_bus_equals_a_plain_loop_with_the_same_arrivals(nats_server, tmp_path, monkeypatch):
    folders = {s: write_classes(tmp_path / s, {"cat": 12, "dog": 6 * n}, seed=n) for n, s in enumerate("abc", 1)}
    train = {"rounds": 5, "strategy": "fedbuff", "bufferSize": 2, "serverLearningRate": 0.8}
    spec, seen = experiment_of(model={"name": "small_cnn"}, train=train).spec, []
    flushed = fedbuff.flushed
    monkeypatch.setattr(fedbuff, "flushed", lambda *arguments: seen.append(flushed(*arguments)) or seen[-1])
    async with federation(nats_server, tmp_path, folders) as bed:
        census = await take_census(bed.coordinator(spec), spec)
        start = starting_classifier(spec, census.classes)
        trained = await sites.train(bed.coordinator(spec), census, start, spec.train)
        assert [await bed.messages_in(stream) for stream in ("TASKS", "BROADCAST")] == [0, 0]

    versions, arrivals = (
        [start.weights, *seen],
        [record.attendance.staleness for record in trained.outcome.history.rounds],
    )
    assert max(max(flush.values()) for flush in arrivals) > 0
    assert weights_digest(trained.outcome.final) == weights_digest(versions[-1])
    for version, flush in enumerate(arrivals):
        expected = {name: array.astype(float) for name, array in versions[version].items() if name.endswith("weight")}
        for site, staleness in flush.items():
            began = versions[version - staleness]
            random = seeded(0, site, f"train.{version - staleness + 1}.fit.sent")
            task = sites.train_task(start.with_weights(began), **train)
            change = task.run(sites.site_at(tmp_path / "state" / site / RUN, random)).mean_change()
            for name in expected:
                expected[name] += 0.8 * change[name] / math.sqrt(1 + staleness) / 2
        for name, array in expected.items():
            np.testing.assert_allclose(versions[version + 1][name], array, atol=1e-6, err_msg=name)
