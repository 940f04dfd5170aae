"""The runs that have been put to a site, and what its owner has decided of each.

A proposal is kept as it first came, so the hub cannot change it between the owner's look and the first task.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from fedcore.bus.messages import Proposal
from fedcore.bus.subjects import token
from fedcore.digests import DIGEST, json_with_digest, read_checked_json
from fedcore.errors import DamagedFileError, DataError
from fedcore.federation.logbook import Logbook
from fedcore.files import write_private
from fedcore.spec.privacy import Consent
from fedcore.spec.sections import Section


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
        self._folder, self._book = records / "proposals.d", Logbook(Decision, records / "decisions.jsonl")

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


def _read(path: Path) -> Proposal:
    try:
        return Proposal.model_validate({key: part for key, part in read_checked_json(path).items() if key != DIGEST})
    except (DamagedFileError, ValidationError):
        raise DataError(f"{path} is damaged, or from a newer fedcore. Restore the file, or upgrade fedcore.") from None
