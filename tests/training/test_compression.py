import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.analyses.training.compression import BLOCK, Compressed
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.update import Update
from fedcore.bus.codec import MalformedError, encode, pack, unpack
from fedcore.bus.messages import Proposal
from fedcore.models.classifier import Classifier
from fedcore.pipeline.conduct import conduct
from fedcore.site.egress import Egress
from tests.harness import RUN, asynchronous, experiment_of, federation
from tests.sites import model_of, site_with, train_task, write_splits

BOTH = {"cat": 6, "dog": 6}
HALF_A_STEP = {"float16": 2**-11, "int8": 0.5 / 127}  # of a block's largest number


@given(st.integers(0, 2**32), st.sampled_from(["float16", "int8"]), st.integers(-20, 20))
def test_each_number_comes_back_within_half_a_step_of_its_own_tensor(seed, how, power):
    random, shapes = np.random.default_rng(seed), {"b": (3, BLOCK // 2), "a": (), "c": (5,), "still": (2, 2)}
    sizes = {"a": 1, "b": 10.0**power, "c": 1e-6, "still": 0}
    change = {name: np.asarray(sizes[name] * random.normal(size=shape), np.float32) for name, shape in shapes.items()}
    back = unpack(Compressed, pack(Compressed.of(change, how))).expanded(dict(sorted(change.items())), how)
    for name, array in change.items():
        assert back[name].shape == array.shape
        assert np.abs(back[name] - array).max() <= 1.001 * HALF_A_STEP[how] * np.abs(array).max()


@pytest.mark.parametrize("codes", [b"", b"no zlib", zlib.compress(bytes(3)), zlib.compress(bytes(10**8))], ids=len)
def test_codes_that_do_not_fit_the_model_are_refused(codes):
    forged = Compressed(scales=np.ones(1, np.float32), codes=np.frombuffer(codes, np.uint8))
    with pytest.raises(MalformedError, match="does not fit"):
        forged.expanded({"w": np.zeros(4, np.float32)}, "int8")


def test_a_real_update_takes_half_and_a_quarter_of_the_bytes(tmp_path):
    site, model = site_with(tmp_path, train=BOTH), model_of("custom_cnn", imageSize=40)
    plain, half, quarter = (encode(train_task(model, compression=how).run(site)).size for how in (None, *HALF_A_STEP))
    assert (plain / half > 2, plain / quarter > 4) == (True, True)


def test_a_model_in_float16_takes_half_the_bytes_and_arrives_as_rounded_float32():
    weights = {"fine": np.float32([1 + 2**-12, -3] * 5000), "huge": np.float32([1e5 + 1]), "kept": np.float32([0.1])}
    exact = model_of().with_weights(weights)
    halved = exact.sent_in_float16(["fine", "huge"])
    arrived = unpack(Classifier, pack(halved)).weights
    np.testing.assert_equal(halved.weights, weights)
    np.testing.assert_equal(arrived, weights | {"fine": np.float32([1, -3] * 5000)})
    assert {array.dtype.name for array in arrived.values()} == {"float32"}
    assert len(pack(exact)) - len(pack(halved)) == pytest.approx(2 * 10_000, abs=20)


@asynchronous
async def test_sites_get_a_rounded_model_and_the_hub_keeps_steps_too_small_for_it(nats_server, tmp_path, monkeypatch):
    """The weight is 1, where float16's numbers lie 2⁻¹⁰ apart. Each round adds 2⁻¹³."""
    name, given = "backbone.block1.1.weight", []

    def run(self, site) -> Update:
        given.append((before := self.model.weights)[name][0])
        return Update.between(before, before | {name: before[name] + np.float32(2**-13)}, self.parts, 1, 0)

    monkeypatch.setattr(Train, "run", run)
    experiment = experiment_of(model={"name": "small_cnn"}, train={"rounds": 6, "compression": "float16"}).for_sites(1)
    async with federation(nats_server, tmp_path, {"a": write_splits(tmp_path / "d", train=BOTH)}) as bed:
        results = await conduct(bed.coordinator(experiment.spec), experiment)
    assert given == [1] * 5 + [1 + 2**-10]
    assert results.model.weights[name][0] == 1 + 6 * 2**-13


@asynchronous
async def test_a_change_too_small_for_8_bits_adds_up_over_the_rounds_that_counted(nats_server, tmp_path, monkeypatch):
    """Each round moves one weight by 1 and its neighbour by 0.002, a quarter of a step. Round 2's reply is lost."""
    between, answer, name = Update.between, Egress.answer, "head.0.bias"

    def scripted(before, after, parts, examples, loss):
        step = np.zeros_like(before[name])
        step[:2] = 1, 0.002
        return between(before, before | {name: before[name] + step}, parts, examples, loss)

    def spoilt_in_round_2(self, assignment, task, site):
        reply = answer(self, assignment, task, site)
        is_spoilt = isinstance(task, Train) and (site.name, assignment.step) == ("b", "train.2.fit")
        return reply.model_copy(update={"loss": np.nan}) if is_spoilt else reply

    monkeypatch.setattr(Update, "between", scripted)
    monkeypatch.setattr(Egress, "answer", spoilt_in_round_2)
    train = {"rounds": 8, "localEpochs": 1, "compression": "int8"}
    experiment = experiment_of(model={"name": "small_cnn"}, train=train, participation={"sites": 2, "quorum": 1})
    async with federation(nats_server, tmp_path, dict.fromkeys("ab", write_splits(tmp_path / "d", train=BOTH))) as bed:
        fed, bed.run.is_proposed = bed.coordinator(experiment.spec), True  # or the sites would pass for older ones
        await bed.hub.propose(Proposal(run=RUN, name="test", experiment=experiment.as_json(), upload=None))
        results = await conduct(fed, experiment)
    assert list(results.training.history.rounds[1].attendance.rejected) == ["b"]
    moved = (results.training.final[name] - model_of().weights[name])[:2]
    assert moved == pytest.approx([8, 0.016], abs=1.5 * HALF_A_STEP["int8"])


@pytest.mark.parametrize(
    ("train", "privacy", "words"),
    [
        ({"strategy": "fedbuff"}, {}, "Use float16"),
        ({}, {"secureAggregation": True}, "own update to expand"),
        ({}, {"noiseMultiplier": 1, "level": "site"}, "past the bound"),
    ],
)
def test_what_cannot_be_compressed_is_refused_with_the_reason(train, privacy, words):
    with pytest.raises(ValueError, match=words):
        experiment_of(train=train | {"compression": "int8"}, privacy=privacy)
