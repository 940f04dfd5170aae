"""`fedcore site approve`: what it shows, what it records, and what the site then lets leave."""

import json
import os

import numpy as np
import pytest

from fedcore.analyses.provenance.site_scores import WeighAccount
from fedcore.analyses.provenance.tasks import DifferentiateMistakes
from fedcore.analyses.training.trainable import trainable_of
from fedcore.bus.messages import Proposal
from fedcore.bus.signing import Submitter
from fedcore.core.errors import DataError, InputError
from fedcore.models.contributions import OwnContribution, Query
from fedcore.pipeline.conduct import relay
from fedcore.protocol.disclosures import QUERY_ABOUT, RefusalError
from fedcore.site.approval import Approvals, RunApproval
from fedcore.site.config import SiteFile
from fedcore.site.policy import Policy
from fedcore.site.run_description import described
from tests.commands import fedcore
from tests.harness import RUN, asynchronous, eventually, experiment_of, federation
from tests.site.test_approval import ANALYSTS, ASSIGNMENT, proposed, training

UNMASKED = ASSIGNMENT.model_copy(update={"masking": None})


def gradients():
    train = training()
    layout = trainable_of(train.model, train.spec).layout(train.model.weights)
    return DifferentiateMistakes(model=train.model, first=np.zeros(1), layout=layout, sample_size=8, pairs=[(0, 1)])


def allowed_by(approval):
    asked = {
        "masked updates": (ASSIGNMENT, training(multiplier=0)),
        "updates": (UNMASKED, training(multiplier=0)),
        "gradients": (ASSIGNMENT, gradients()),
    }
    allowed = set()
    for name, (assignment, task) in asked.items():
        try:
            approval.check(assignment, task)
            allowed.add(name)
        except RefusalError:
            pass
    return allowed


@pytest.fixture
def file(tmp_path):
    """With no policy."""
    (path := tmp_path / "site.yaml").write_text("name: tartu\ndatasets: {data: photos}\n")
    return path


def test_a_site_waits_by_default_and_only_the_flag_gives_consent(file):
    site = SiteFile.load(file)
    (approval := RunApproval(site.policy, site.state)).receive(proposed(privacy={}, provenance={}))
    assert (approval.holds("r"), allowed_by(approval)) == (True, set())

    shown = fedcore("site", "approve", file, "test", "--yes").stdout
    assert all(f"None leave without --consent {word}" in shown for word in ("updates", "gradients"))
    assert allowed_by(approval) == {"masked updates"}

    shown = fedcore("site", "approve", file, "test", "--consent", "gradients", "--yes").stdout
    assert "Gradients        Consent is given with this approval" in shown
    assert allowed_by(approval) == {"masked updates", "gradients"}
    assert "with consent to gradients" in fedcore("site", "approve", file).stdout
    assert approval.consents("another") == set()

    Approvals(site.state).decide("r", "test", True, "officer", ["updates"])
    assert allowed_by(approval) == {"masked updates", "updates"}


@pytest.mark.parametrize(
    ("arguments", "words"), [(["test", "--consent=all"], 'cannot be "all"'), (["--consent=updates"], "Name the run")]
)
def test_a_consent_that_means_nothing_is_refused(file, arguments, words):
    assert words in fedcore("site", "approve", file, *arguments, "--yes", status=2).stderr


@pytest.mark.parametrize("consent", [[], ["updates"], ["gradients"]])
def test_a_site_that_asks_for_no_approval_has_only_its_policys_consent(tmp_path, consent):
    assert allowed_by(RunApproval(Policy(approval=False, consent=consent), tmp_path)) == {"masked updates", *consent}


def test_consent_does_not_let_gradients_leave_a_run_with_noise(tmp_path):
    (approval := RunApproval(Policy(), tmp_path)).receive(proposed(provenance={}))
    Approvals(tmp_path).decide("r", "test", True, "officer", ["gradients"])
    with pytest.raises(RefusalError, match="gradients without noise"):
        approval.check(ASSIGNMENT, gradients())


def test_the_officer_is_told_why_a_run_needs_single_updates(file):
    lines = dict(described(SiteFile.load(file), proposed(privacy={}, train={"strategy": "krum"}), [], lambda *_: None))
    assert "cannot take part without them, as train.strategy is krum" in lines["Single updates"]
    assert "Gradients" not in lines
    assert lines["Trains with"] == "The strategy krum, and the trainer default"


@pytest.mark.parametrize("has_models_folder", [False, True])
def test_no_model_is_downloaded_for_a_run_that_is_only_shown(file, monkeypatch, has_models_folder):
    def download(model, *_):
        assert os.environ["HF_HUB_OFFLINE"] == "1", "it would have been downloaded"
        raise InputError(f"{model} is not here.")

    monkeypatch.setattr("fedcore.models.download._download", download)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("FEDCORE_MODELS", "")
    file.write_text(file.read_text() + "models: models\n" * has_models_folder)
    proposal = proposed(privacy={}, concepts={"models": {"embedder": "someone/embedder"}})
    lines = dict(described(SiteFile.load(file), proposal, [], lambda *_: None))
    assert lines.get("It would refuse") == ("someone/embedder is not here." if has_models_folder else None)


def test_a_proposal_that_has_changed_on_the_disk_is_not_taken_for_the_approved_one(tmp_path):
    (approvals := Approvals(tmp_path)).keep(proposed())
    (path,) = tmp_path.glob("proposals.d/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"experiment": proposed(seed=1).experiment}))
    with pytest.raises(DataError, match="is damaged"):
        approvals.proposal("r")


def query_about(run, by=ANALYSTS):
    written = experiment_of(provenance={}, train={}).as_written() | {
        "metadata": {"name": "query", "annotations": {QUERY_ABOUT: run}}
    }
    proposal = Proposal(run=RUN, name="query", experiment=json.dumps(written), upload=None)
    return proposal.model_copy(update={"signature": by.sign(*proposal.signed_parts)})


def test_an_approval_covers_its_submitters_queries_about_that_run_and_nothing_else(tmp_path):
    def weighing(run):
        return WeighAccount(of_run=run, gradients=np.eye(2), is_credited=True)

    (approval := RunApproval(Policy(), tmp_path)).receive(proposed(privacy={}, provenance={}))
    Approvals(tmp_path).decide("r", "test", True, "officer")
    with pytest.raises(RefusalError, match="not about the run"):
        approval.check(UNMASKED, weighing("another"))
    approval.receive(query_about("r"))
    assert not approval.holds(RUN)
    asked = ASSIGNMENT.model_copy(update={"run": RUN})
    for task in (weighing("another"), training()):
        with pytest.raises(RefusalError, match="not about the run"):
            approval.check(asked, task)
    for other in (query_about("another"), query_about("r", by=Submitter(name="analysts"))):
        approval.receive(other)
        assert approval.holds(RUN)
        approval.forget(RUN)


@asynchronous
async def test_a_query_waits_for_a_site_whose_approval_does_not_cover_it(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=[]) as bed:
        for site in "ab":
            OwnContribution(added=np.float32([1, 2]), credited=np.float32([3, 4])).save(tmp_path / "state" / site, "r")
            await bed.start(site, policy=Policy(consent=["updates"], leastGroup=1))
        (at_a := Approvals(tmp_path / "state/a")).keep(proposed())
        at_a.decide("r", "test", True, "officer")
        await bed.hub.propose(query_about("r", ANALYSTS))
        fed = bed.coordinator()
        bed.run.is_proposed = True
        query = Query(run="r", sites=["a", "b"], gradients=np.eye(2, dtype=np.float32))
        async with bed.meanwhile(relay(fed, query)) as pending:
            await eventually(lambda: f'approve site.yaml {RUN}" at b.' in (bed.run.stage.waiting or ""))
            Approvals(tmp_path / "state/b").decide(RUN, "query", True, "officer")
            answers = await pending
    assert {site: scores.tolist() for site, scores in answers.scores.items()} == {"a": [3, 4], "b": [3, 4]}
    assert (answers.reasons, [one.run for one in at_a.proposals()]) == ({}, ["r"])
