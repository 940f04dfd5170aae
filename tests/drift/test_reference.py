"""The drift reference's mathematics, on descriptors whose distribution is known."""

import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis

from fedcore.analyses.drift.reference import MIN_VARIANCE, RARE, Moments, Reference, histogram_of
from fedcore.core.errors import DamagedFileError
from fedcore.protocol.sums import added

WIDTH = 40


def reference_of(*sites):
    moments = added(Moments.of(sites[0][:0], with_site=False), (Moments.of(rows, with_site=True) for rows in sites))
    pooled = moments.gaussian(WIDTH)
    return Reference.of(moments, pooled, sum(histogram_of(pooled.held_out_distances(rows)) for rows in sites))


class Source:
    """Correlated descriptors with heavy tails."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.mixing = self.random.normal(size=(WIDTH, WIDTH)) + 3 * np.eye(WIDTH)

    def __call__(self, count, shift=0.0):
        """`shift` is in standard deviations, in each of the independent directions."""
        return (self.random.standard_t(8, (count, WIDTH)) / (8 / 6) ** 0.5 + shift) @ self.mixing


def share_drifted(trial, repeats=100):
    return np.mean(
        [reference.test(rows).drifted for reference, rows in (trial(Source(seed)) for seed in range(repeats))]
    )


def test_the_sites_sums_give_the_pooled_gaussian_and_each_patients_held_out_distance():
    rows = Source(0)(150)
    pooled = reference_of(rows[:20], rows[20:]).pooled
    assert pooled.covariance == pytest.approx(np.cov(rows.T) + MIN_VARIANCE * np.eye(WIDTH))
    for left_out in (0, 50):
        rest = np.delete(rows, left_out, axis=0)
        expected = mahalanobis(rows[left_out], rest.mean(axis=0), np.linalg.inv(np.cov(rest.T))) ** 2 / WIDTH
        assert pooled.held_out_distances(rows)[left_out] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("patients", [120, 600])
def test_few_new_inputs_of_the_same_source_are_unfamiliar(patients):
    sources = [Source(seed) for seed in range(40)]
    shares = [reference_of(draw(patients)).are_unfamiliar(draw(500)).mean() for draw in sources]
    assert RARE / 4 < np.mean(shares) <= RARE * 1.2


@pytest.mark.parametrize("count", [10, 30, 100, 1000])
def test_the_same_source_is_no_drift_however_large_the_set(count):
    assert share_drifted(lambda draw: (reference_of(draw(100), draw(100)), draw(count))) <= 0.02


def test_one_sites_data_is_no_drift_though_the_sites_differ():
    assert share_drifted(lambda draw: (reference_of(draw(300), draw(30, shift=1)), draw(100, shift=1))) <= 0.05


def test_a_shift_that_no_single_input_shows_is_drift():
    assert share_drifted(lambda draw: (reference_of(draw(150), draw(150)), draw(100, shift=0.5))) >= 0.95
    assert reference_of((draw := Source(0))(300)).are_unfamiliar(draw(500, shift=0.5)).mean() < 0.1


def test_strange_inputs_that_leave_the_mean_alone_are_drift():
    def trial(draw):
        return reference_of(draw(300)), np.concatenate([draw(70), draw(15, shift=3), draw(15, shift=-3)])

    assert share_drifted(trial) >= 0.95


def test_a_number_that_never_varied_makes_only_a_changed_input_unfamiliar():
    grey = np.eye(WIDTH)[0]
    reference = reference_of((draw := Source(0))(200) * (1 - grey))
    usual = draw(100) * (1 - grey)
    assert not reference.test(usual).drifted
    assert reference.are_unfamiliar(usual + 0.1 * grey).all()
    assert reference.are_unfamiliar(usual * np.nan).all()


def test_its_file_gives_the_same_verdict_and_damage_is_noticed(tmp_path):
    (reference := reference_of((draw := Source(0))(100), draw(100, shift=1))).save(path := tmp_path / "reference")
    assert Reference.load(path).test(rows := draw(50)) == reference.test(rows)
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(DamagedFileError):
        Reference.load(path)
