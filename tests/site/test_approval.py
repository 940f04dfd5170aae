"""A site against a hub that says one thing and asks another."""

from contextlib import nullcontext

import pytest

from fedcore.bus.blobs import BlobRef
from fedcore.bus.messages import Assignment, Fold, Masking, Proposal
from fedcore.bus.signing import Submitter, fingerprint_of
from fedcore.protocol.disclosures import RefusalError
from fedcore.protocol.tasks import Noise
from fedcore.site.approval import Approvals, RunApproval
from fedcore.site.policy import Policy
from tests.harness import experiment_of
from tests.sites import model_of, train_task
from tests.toys import Scale

ANALYSTS = Submitter(name="analysts")
SPEC = {"model": {"name": "small_cnn"}, "train": {}, "privacy": {"secureAggregation": True, "noiseMultiplier": 2}}
ASSIGNMENT = Assignment(
    run="r",
    step="s",
    order=1,
    dataset="data",
    classes=None,
    seed=0,
    task="Train",
    parameters=BlobRef.model_construct(),
    most_bytes=1,
    masking=Masking(session="s", peers=["a", "b"]),
)


def proposed(by=ANALYSTS, **spec):
    proposal = Proposal(run="r", name="test", experiment=experiment_of(**SPEC | spec).model_dump_json(), upload=None)
    return proposal.model_copy(update={"signature": by and by.sign(*proposal.signed_parts)})


def training(model="small_cnn", level="record", multiplier=2, **train):
    noise = Noise(level=level, multiplier=multiplier, bound=1) if multiplier else None
    return train_task(model_of(model), **train).model_copy(update={"noise": noise})


@pytest.fixture
def approved(tmp_path):
    (approval := RunApproval(Policy(approval=True), tmp_path)).receive(proposed())
    assert approval.holds("r")
    Approvals(tmp_path).decide("r", "test", True, "officer")
    assert not approval.holds("r")
    approval.check(ASSIGNMENT, training())
    return approval


@pytest.mark.parametrize(
    ("changes", "task", "words"),
    [
        ({"dataset": "other"}, training, "other data"),
        ({"classes": ["cat"]}, training, "other data"),
        ({"problem": "regression"}, training, "other labels"),
        ({"fold": Fold(number=1, of=5)}, training, "other splits"),
        ({"masking": None}, training, "a reply without masks"),
        ({}, Scale, '"other" work'),
        ({}, lambda: training("custom_cnn"), "another model"),
        ({}, lambda: training(multiplier=0), "less noise"),
        ({}, lambda: training(multiplier=1.9), "less noise"),
        ({}, lambda: training(level="site"), "less noise"),
        ({"run": "unheard-of"}, training, "this hub does not say"),
    ],
)
def test_an_approval_covers_only_what_was_shown(approved, changes, task, words):
    with pytest.raises(RefusalError, match=words):
        approved.check(ASSIGNMENT.model_copy(update=changes), task())


OWN_CODE = {"strategy": "plugin:damped", "trainer": "own"}


@pytest.mark.parametrize(
    ("baselines", "asked", "is_allowed"),
    [
        (None, OWN_CODE, True),
        (None, OWN_CODE | {"strategy": "plugin:other"}, False),
        (None, OWN_CODE | {"trainer": "other"}, False),
        (None, {"strategy": "plugin:damped"}, False),
        (None, {"trainer": "own"}, False),
        (["alone"], {"trainer": "own"}, True),  # a baseline keeps the trainer, and has no strategy
        (["alone"], OWN_CODE | {"strategy": "scaffold"}, False),
        (["alone"], {}, False),
    ],
)
def test_an_approval_covers_only_the_proposed_strategy_and_trainer(tmp_path, baselines, asked, is_allowed):
    approval = RunApproval(Policy(), tmp_path)
    approval.receive(proposed(train=OWN_CODE, privacy={}, evaluation={"baselines": baselines}))
    Approvals(tmp_path).decide("r", "test", True, "officer")
    with nullcontext() if is_allowed else pytest.raises(RefusalError, match="another strategy or trainer"):
        approval.check(ASSIGNMENT, training(multiplier=0, **asked))


def test_an_approval_covers_a_trainers_file_only_with_the_proposed_digest(tmp_path):
    approval, train = RunApproval(Policy(), tmp_path), {"trainer": f"train.py:Own@{'a' * 64}"}
    approval.receive(proposed(train=train, privacy={}))
    Approvals(tmp_path).decide("r", "test", True, "officer")
    approval.check(ASSIGNMENT, training(multiplier=0, **train))
    with pytest.raises(RefusalError, match="another strategy or trainer"):
        approval.check(ASSIGNMENT, training(multiplier=0, trainer=f"train.py:Own@{'b' * 64}"))


def test_an_approval_outlasts_a_restart_and_can_be_taken_back(approved, tmp_path):
    (restarted := RunApproval(Policy(approval=True), tmp_path)).check(ASSIGNMENT, training())
    Approvals(tmp_path).decide("r", "test", False, "officer")
    with pytest.raises(RefusalError, match="has refused this run"):
        restarted.check(ASSIGNMENT, training())


@pytest.mark.parametrize(
    "forged",
    [
        proposed(by=None),
        proposed(by=Submitter(name="analysts")),
        proposed().model_copy(update={"experiment": proposed(seed=1).experiment}),
        proposed().model_copy(update={"upload": "0" * 64}),
    ],
)
def test_only_a_listed_key_that_signed_this_very_run_is_let_in(tmp_path, forged):
    (approval := RunApproval(Policy(approval=False, submitters=[fingerprint_of(ANALYSTS.key)]), tmp_path)).receive(
        proposed()
    )
    approval.check(ASSIGNMENT, training())
    approval.receive(forged)
    with pytest.raises(RefusalError, match="none of them has signed"):
        approval.check(ASSIGNMENT, training())
