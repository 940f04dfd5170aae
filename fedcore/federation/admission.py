"""Whether a site works for a run at all: who submitted it, and whether the site's owner has approved it."""

from pathlib import Path
from typing import Any

import structlog

from fedcore.bus.messages import Assignment, Proposal
from fedcore.federation.approvals import Approvals
from fedcore.federation.policy import Policy, RefusalError, lack_of_consent
from fedcore.federation.tasks import Task
from fedcore.federation.undertaking import check_as_proposed, experiment_in
from fedcore.spec.privacy import Consent

MOST_REMEMBERED = 16

log = structlog.get_logger()


class Admission:
    def __init__(self, policy: Policy, records: Path) -> None:
        self._policy, self._approvals = policy, Approvals(records)
        self._recent: dict[str, Proposal] = {}
        self._held: set[str] = set()

    def proposal(self, run: str) -> Proposal | None:
        return self._approvals.proposal(run) if self._policy.approval else self._recent.get(run)

    def receive(self, proposal: Proposal) -> None:
        self._recent = dict([*self._recent.items(), (proposal.run, proposal)][-MOST_REMEMBERED:])
        if self._policy.approval and self._is_from_a_submitter(proposal):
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
        if policy.approval and not ((decision := self._approvals.decision(run)) and decision.is_approved):
            raise RefusalError("Its owner has refused this run.")
        check_as_proposed(experiment_in(proposal).spec, assignment, task)

    def _is_from_a_submitter(self, proposal: Proposal) -> bool:
        allowed = self._policy.submitters
        return allowed is None or (proposal.signer is not None and proposal.signer.fingerprint in allowed)
