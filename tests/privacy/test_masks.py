from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from fedcore.bus.messages import Masking, Pairing
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from fedcore.privacy.secagg import shamir
from fedcore.privacy.secagg.client import LOST, SecAggClient
from fedcore.privacy.secagg.fixed_point import as_words, from_words
from fedcore.privacy.secagg.pairwise import PairwiseClient

HALF_A_STEP = 2.0**-25
NAMES = ["a", "b", "c", "d"]


class Mixed(Value):
    named: dict[str, Array]
    counts: Array
    loss: float


def mixed(values, counts=(0,), dtype=float):
    return Mixed(named={"x": np.array(values, dtype), "y": np.zeros(2)}, counts=np.array(counts), loss=values[0])


@given(st.binary(min_size=32, max_size=32), st.integers(2, 6), st.data())
def test_any_threshold_of_shares_gives_the_secret_and_one_fewer_does_not(secret, holders, data):
    threshold = data.draw(st.integers(2, holders))
    shares = list(enumerate(shamir.split(secret, holders, threshold)))
    assert {shamir.join(dict(some)) for some in combinations(shares, threshold)} == {secret}
    assert secret not in {shamir.join(dict(some)) for some in combinations(shares, threshold - 1)}


@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.integers(-(2**50), 2**50)), min_size=2, max_size=20))
def test_a_sum_of_words_is_exact_for_integers_and_within_half_a_step_for_each_float(replies):
    words = np.sum([as_words(mixed([value], [count]), len(replies)) for value, count in replies], axis=0)
    total, (values, counts) = from_words(words, mixed([0.0])), zip(*replies, strict=True)
    assert total.counts.tolist() == [sum(counts)]
    assert total.named["x"][0] == total.loss == pytest.approx(sum(values), rel=1e-14, abs=len(values) * HALF_A_STEP)


def test_twelve_sites_of_sixty_thousand_examples_have_the_right_mean():
    own = np.random.default_rng(0).normal(size=(12, 1000)) * np.logspace(-6, 4, 1000)  # from a tiny step to a variance
    weighted = np.float32(60_000 * own)
    words = np.sum([as_words(mixed(row, dtype=np.float32), 12) for row in weighted], axis=0)
    mean = from_words(words, mixed(np.zeros(1000))).named["x"] / 720_000
    np.testing.assert_allclose(mean, weighted.sum(axis=0, dtype=float) / 720_000, rtol=1e-15, atol=HALF_A_STEP / 60_000)


def test_the_order_of_a_dict_does_not_matter():
    reply = mixed([1.5, 2.5])
    turned = reply.model_copy(update={"named": dict(reversed(reply.named.items()))})
    assert from_words(as_words(turned, 2), mixed([0.0, 0.0])).named["x"].tolist() == [1.5, 2.5]


@pytest.mark.parametrize("value", [2.0**39 / 12, -1e30, np.nan])
def test_a_number_that_could_overflow_the_sum_is_refused(value):
    with pytest.raises(FedcoreError, match="no room"):
        as_words(mixed([value]), 12)


@pytest.fixture
def sealed(tmp_path):
    """What each of four sites has sealed for "a", with a threshold of three. Each call opens a client afresh."""
    roster = {name: SecAggClient(tmp_path / name, name).public_keys("s") for name in NAMES}
    return {name: SecAggClient(tmp_path / name, name).sealed_shares("s", roster, 3)["a"] for name in NAMES}


@pytest.fixture
def client(tmp_path, sealed):
    return lambda: SecAggClient(tmp_path / "a", "a")


def test_a_masked_reply_is_uniform_and_its_masks_are_never_used_on_another(client):
    masking, reply = Masking(session="s", peers=NAMES), mixed(np.ones(50_000))
    words = client().masked(masking, reply).words
    assert kstest(words / 2**64 + 0.5, "uniform").pvalue > 1e-9
    assert (client().masked(masking, reply).words == words).all()
    for again in [(masking, mixed(np.zeros(50_000))), (Masking(session="s", peers=NAMES[:3]), reply)]:
        with pytest.raises(FedcoreError, match=LOST):
            client().masked(*again)


def test_a_restarted_site_never_gives_both_kinds_of_share_for_a_peer(client, sealed):
    client().masked(Masking(session="s", peers=NAMES), mixed([1.0]))
    given = client().revealed_shares("s", NAMES, sealed)
    with pytest.raises(FedcoreError, match="has given its shares for other replies"):
        client().revealed_shares("s", NAMES[:3], sealed)
    assert client().revealed_shares("s", NAMES, sealed) == given
    assert list(given) == NAMES


def test_a_site_helps_with_no_sum_of_fewer_than_the_threshold(client, sealed, tmp_path):
    with pytest.raises(FedcoreError, match="fewer sites than the threshold"):
        client().masked(Masking(session="s", peers=NAMES[:2]), mixed([1.0]))
    client().masked(Masking(session="s", peers=NAMES), mixed([1.0]))
    with pytest.raises(FedcoreError, match="fewer replies than the threshold"):
        client().revealed_shares("s", NAMES[:2], sealed)
    roster = {name: SecAggClient(tmp_path / name, name).public_keys("next") for name in NAMES}
    with pytest.raises(FedcoreError, match="no majority"):
        client().sealed_shares("next", roster, 2)
    with pytest.raises(FedcoreError, match=LOST):  # the next sum's secrets have replaced the last's
        client().revealed_shares("s", NAMES, sealed)


def test_a_share_that_was_changed_or_sealed_by_another_site_is_left_out(client, sealed):
    client().masked(Masking(session="s", peers=NAMES), mixed([1.0]))
    forged = sealed | {"b": sealed["c"], "d": sealed["d"][::-1]}
    assert list(client().revealed_shares("s", NAMES, forged)) == ["a", "c"]


@pytest.fixture
def pairwise(tmp_path):
    """Opens a site's client afresh."""
    return lambda name: PairwiseClient(tmp_path / name, name)


def paired(pairwise, names=NAMES, nonce=bytes(16), threshold=3, **keys):
    keys = {name: pairwise(name).public_key() for name in names} | keys
    return Masking(session="s", peers=names, pairing=Pairing(keys=keys, nonce=nonce, threshold=threshold))


def test_pairwise_masks_cancel_in_the_sum_of_all_sites_and_in_no_smaller_one(pairwise):
    reply = mixed(np.arange(20_000.0))
    words = np.array([pairwise(name).masked(paired(pairwise), reply).words for name in NAMES])
    assert (words.sum(axis=0) == len(NAMES) * as_words(reply, len(NAMES))).all()
    for some in (some for size in (1, 2, 3) for some in combinations(words, size)):
        assert kstest(np.sum(some, axis=0) / 2**64 + 0.5, "uniform").pvalue > 1e-9


def test_a_nonce_masks_one_reply_only_and_another_gives_other_masks(pairwise, tmp_path):
    masking, reply = paired(pairwise), mixed(np.ones(20_000))
    words = pairwise("a").masked(masking, reply).words
    assert (pairwise("a").masked(masking, reply).words == words).all()
    for again in [(masking, mixed(np.zeros(20_000))), (paired(pairwise, NAMES[:3]), reply)]:
        with pytest.raises(FedcoreError, match=LOST):
            pairwise("a").masked(*again)
    other = pairwise("a").masked(paired(pairwise, nonce=b"x" * 16), reply).words
    assert kstest((other - words) / 2**64 + 0.5, "uniform").pvalue > 1e-9

    (tmp_path / "a" / bytes(16).hex()).write_bytes(b"")  # a damaged record does not free its nonce
    with pytest.raises(FedcoreError, match=LOST):
        pairwise("a").masked(masking, mixed(np.zeros(20_000)))


def test_a_site_pairs_with_no_roster_under_which_its_masks_would_cancel_or_be_missing(pairwise):
    for masking, words in [
        (paired(pairwise, ["a"], threshold=1), "no majority"),
        (paired(pairwise, threshold=2), "no majority"),
        (paired(pairwise, c=pairwise("b").public_key()), "two keys are the same"),
        (paired(pairwise, a=pairwise("e").public_key()), LOST),
        (paired(pairwise, ["a", "b"], threshold=2).model_copy(update={"peers": NAMES}), "not those of its sites"),
    ]:
        with pytest.raises(FedcoreError, match=words):
            pairwise("a").masked(masking, mixed([1.0]))
