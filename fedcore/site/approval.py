"""The runs that have been put to a site, and what its owner has decided of each.

A proposal is kept as it first came, so the hub cannot change it between the owner's look and the first task.

Whether a site works for a run at all: who submitted it, and whether the site's owner has approved it.
"""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import structlog
from pydantic import Field, ValidationError

from fedcore.bus.messages import Assignment, Proposal
from fedcore.bus.subjects import token
from fedcore.core.errors import DamagedFileError, DataError, FedcoreError
from fedcore.core.files import DIGEST, json_with_digest, read_checked_json, write_private
from fedcore.protocol.disclosures import (
    EXEMPT,
    RefusalError,
    asks_of,
    experiment_in,
    lack_of_consent,
    models_in,
    queried_run,
)
from fedcore.protocol.tasks import Task
from fedcore.site.audit_log import AppendOnlyLog
from fedcore.site.policy import Policy
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import Consent
from fedcore.spec.sections import Section

MAX_REMEMBERED = 16

log = structlog.get_logger()


class Decision(Section):
    format: Literal[1] = 1
    time: datetime
    by: str  # the account on this machine
    run: str
    experiment: str
    is_approved: bool
    consents: list[Consent] = Field(default_factory=list)  # given with it, for this run alone


class Approvals:
    def __init__(self, records: Path) -> None:
        self._folder, self._book = records / "proposals.d", AppendOnlyLog(Decision, records / "decisions.jsonl")

    def proposal(self, run: str) -> Proposal | None:
        return _read(path) if (path := self._path(run)).exists() else None

    def proposals(self) -> list[Proposal]:
        """The oldest first."""
        return [_read(path) for path in sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime)]

    def keep(self, proposal: Proposal) -> None:
        write_private(self._path(proposal.run), json_with_digest(proposal.model_dump(mode="json")))

    def forget(self, run: str) -> None:
        """One that has ended undecided."""
        if self.decision(run) is None:
            self._path(run).unlink(missing_ok=True)

    def decision(self, run: str) -> Decision | None:
        """The latest stands."""
        return {decision.run: decision for decision in self._book}.get(run)

    def decide(self, run: str, experiment: str, is_approved: bool, by: str, consents: Iterable[Consent] = ()) -> None:
        time = datetime.now(UTC).replace(microsecond=0)
        given = sorted(set(consents)) if is_approved else []
        self._book.append(
            Decision(time=time, by=by, run=run, experiment=experiment, is_approved=is_approved, consents=given)
        )

    def _path(self, run: str) -> Path:
        return self._folder / f"{token(run)}.json"


class RunApproval:
    def __init__(self, policy: Policy, records: Path) -> None:
        self._policy, self._approvals = policy, Approvals(records)
        self._recent: dict[str, Proposal] = {}
        self._held: set[str] = set()

    def proposal(self, run: str) -> Proposal | None:
        recent = self._recent.get(run)
        if not self._policy.approval:
            return recent
        return self._approvals.proposal(run) or (recent if recent and self._is_covered(recent) else None)

    def receive(self, proposal: Proposal) -> None:
        self._recent = dict([*self._recent.items(), (proposal.run, proposal)][-MAX_REMEMBERED:])
        if self._policy.approval and self._is_from_a_submitter(proposal) and not self._is_covered(proposal):
            self._approvals.keep(proposal)

    def holds(self, run: str) -> bool:
        """Until its owner has decided, the site sends nothing for a run, not even an error."""
        if not (self._policy.approval and self._approvals.proposal(run)) or self._approvals.decision(run):
            return False
        if run not in self._held:
            log.warning('a run waits for "fedcore site approve"', run=run)
        self._held.add(run)
        return True

    def held(self) -> list[str]:
        self._held = {run for run in self._held if self.holds(run)}
        return sorted(self._held)

    def forget(self, run: str) -> None:
        self._approvals.forget(run)

    def consents(self, run: str) -> frozenset[Consent]:
        """What the policy consents to for every run, and the latest decision for this one."""
        decision = self._approvals.decision(run) if self._policy.approval else None
        return frozenset([*self._policy.consent, *(decision.consents if decision else ())])

    def check(self, assignment: Assignment, task: Task[Any]) -> None:
        self._check_admitted(assignment, task)
        needed = task.consent_needed(is_masked=assignment.masking is not None)
        if needed and needed not in self.consents(assignment.run):
            raise RefusalError(lack_of_consent(needed, assignment.run))

    def _check_admitted(self, assignment: Assignment, task: Task[Any]) -> None:
        policy, run = self._policy, assignment.run
        if not (policy.approval or policy.submitters is not None):
            return
        if (proposal := self.proposal(run) or self._recent.get(run)) is None:
            raise RefusalError("Its policy needs to know what a run is, and this hub does not say. Upgrade the hub.")
        if not self._is_from_a_submitter(proposal):
            raise RefusalError("Its policy allows only certain submitters, and none of them has signed this run.")
        if policy.approval and not (self._is_approved(run) or self._is_covered(proposal)):
            raise RefusalError("Its owner has refused this run.")
        if task.run_asked_about() not in ([about] if (about := queried_run(proposal)) else [None, run]):
            raise RefusalError("The task is not about the run that was proposed.")
        _check_as_proposed(experiment_in(proposal).spec, assignment, task)

    def _is_approved(self, run: str) -> bool:
        return bool((decision := self._approvals.decision(run)) and decision.is_approved)

    def _is_covered(self, query: Proposal) -> bool:
        """Is it a query about an approved run, from that run's own submitter? The approval showed that they may ask."""
        with suppress(FedcoreError):  # an Experiment that cannot be read is left to the owner
            if (about := queried_run(query)) and self._is_approved(about) and not self._approvals.decision(query.run):
                approved = self._approvals.proposal(about)
                return approved is not None and _key_of(approved) == _key_of(query)
        return False

    def _is_from_a_submitter(self, proposal: Proposal) -> bool:
        allowed = self._policy.submitters
        return allowed is None or (proposal.signer is not None and proposal.signer.fingerprint in allowed)


def _check_as_proposed(spec: Spec, assignment: Assignment, task: Task[Any]) -> None:
    """Refuses a task that would disclose more than the proposed Experiment says."""
    asks, noise, privacy = asks_of(spec), task.noise_asked(), spec.privacy
    min_noise = next((ask.noise for work, ask in asks.items() if work == task.work), 0)
    named = {model for ask in asks.values() for model in ask.models}
    for is_other, what in [
        (assignment.dataset != spec.dataset or assignment.classes != spec.classes, "other data"),
        (task.work not in (*asks, *EXEMPT), f'"{task.work}" work'),
        (not spec.model.weights and not named.issuperset(models_in(task)), "another model"),
        (privacy.secure_aggregation and not (assignment.masking or task.allow_unmasked), "a reply without masks"),
        (min_noise and not (noise and noise.level == privacy.level and noise.multiplier >= min_noise), "less noise"),
        (privacy.noise_multiplier and task.consent_needed(is_masked=True), "gradients without noise"),
    ]:
        if is_other:
            raise RefusalError(f"The task asks for {what}, which is not in the Experiment that was proposed.")


def _read(path: Path) -> Proposal:
    try:
        return Proposal.model_validate({key: part for key, part in read_checked_json(path).items() if key != DIGEST})
    except (DamagedFileError, ValidationError):
        raise DataError(f"{path} is damaged, or from a newer fedcore. Restore the file, or upgrade fedcore.") from None


def _key_of(proposal: Proposal) -> str | None:
    return signer.key if (signer := proposal.signer) else None
