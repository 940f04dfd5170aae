"""One decision on a sweep, and what it does not cover."""

import pytest

from fedcore.bus.messages import Proposal
from fedcore.bus.signing import Submitter
from fedcore.site.approval import Approvals, RunApproval
from fedcore.site.config import SiteFile
from fedcore.site.policy import Policy
from fedcore.site.run_description import described
from fedcore.spec.loading import as_text
from fedcore.spec.sweep import SWEEP, as_sweep, variants_from

ADA = Submitter(name="ada")
SPEC = {"dataset": "data", "model": {"name": "small_cnn"}, "train": {}, "privacy": {"noiseMultiplier": [2, 0, 1]}}
FIRST, SECOND, THIRD = as_sweep(
    [one.experiment for one in variants_from(as_text({"metadata": {"name": "s"}, "spec": SPEC}))]
)


def proposed(run, experiment, by=ADA, upload=None):
    proposal = Proposal(run=run, name=experiment.metadata.name, experiment=experiment.as_json(), upload=upload)
    return proposal.model_copy(update={"signature": by.sign(*proposal.signed_parts)})


@pytest.fixture
def approved(tmp_path):
    (approval := RunApproval(Policy(), tmp_path)).receive(proposed("a", FIRST))
    approval.receive(proposed("b", SECOND))
    assert approval.holds("b")
    Approvals(tmp_path).decide("a", "s-1", True, "officer", ["updates"])
    return approval


def test_one_approval_covers_the_runs_that_wait_and_those_that_come_later(approved, tmp_path):
    approved.receive(proposed("c", THIRD))
    assert [(approved.holds(run), approved.consents(run)) for run in "abc"] == [(False, {"updates"})] * 3
    Approvals(tmp_path).decide("c", "s-3", False, "officer")
    assert [Approvals(tmp_path).decision(run).is_approved for run in "abc"] == [False] * 3


@pytest.mark.parametrize(
    "other",
    [
        proposed("x", SECOND),  # a second time
        proposed("x", FIRST),
        proposed("x", THIRD, by=Submitter(name="ada")),
        proposed("x", THIRD, upload="0" * 64),
        proposed("x", THIRD.model_copy(update={"spec": THIRD.spec.model_copy(update={"dataset": "secret"})})),
        proposed(
            "x", THIRD.model_copy(update={"metadata": THIRD.metadata.model_copy(update={"annotations": {SWEEP: "["}})})
        ),
    ],
)
def test_it_covers_nothing_that_was_not_listed(approved, other):
    approved.receive(other)
    assert approved.holds("x")


def test_asking_again_for_a_decision_parses_no_experiment(approved, tmp_path, monkeypatch):
    approvals = Approvals(tmp_path)
    first = [approvals.decision(run) for run in "ab"]
    monkeypatch.setattr("fedcore.site.approval.experiment_in", lambda _: pytest.fail("it was parsed again"))
    assert [approvals.decision(run) for run in "ab"] == first
    assert [decision.run for decision in first] == ["a", "a"]


def test_the_owner_is_shown_what_any_of_the_runs_would_send(tmp_path):
    lines = list(described(SiteFile(name="oslo", state=tmp_path), proposed("a", FIRST), [], lambda *_: None))
    assert ("", "s-2: privacy.noiseMultiplier 0.0") in lines
    (without_noise,) = (text for title, text in lines if title == "In some runs" and "a change of the model's" in text)
    assert "With noise" not in without_noise
