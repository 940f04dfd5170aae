"""An Experiment's status: the run's status at the hub, as the phase, conditions and events that kubectl shows."""

from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from fedcore.hub.client import RunView
from fedcore.kube.resource import Resource

MIRRORED = ("Succeeded", "Failed", "Suspended")  # the phases that are conditions too
ALARMING = ("Waiting", "Failed", "Invalid", "NameTaken", "HubUnavailable")


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True)


class Condition(_Part):
    type: str
    status: str
    reason: str
    message: str
    observed_generation: int
    last_transition_time: str


class Status(_Part):
    phase: str = "Pending"
    """The run's state, as `fedcore status` gives it."""
    reason: str = "Pending"
    """The phase, or what is in the way: Invalid, NameTaken, HubUnavailable or Removed."""
    message: str | None = None
    """What the run waits for, or why it failed."""
    run: str | None = None
    """Its id on the hub, once the hub has it."""
    stage: str | None = None
    """What it is doing."""
    percent: int | None = None
    """Of that stage."""
    round: int | None = None
    """The latest training round that has ended."""
    macro_f1: float | None = None
    """That round's, on the validation examples."""
    news: str | None = None
    """That round's figures, in words."""
    sites: int | None = None
    """How many take part, counted up to 100."""
    troubles: list[str] | None = None
    """The sites that are away or failing, and why."""
    observed_generation: int = 0
    """The generation of the spec that the hub has been told of."""
    conditions: list[Condition] = Field(default_factory=list)
    """Accepted, Succeeded, Failed and Suspended."""

    @classmethod
    def of(cls, resource: Resource) -> Self:
        return cls.model_validate(resource.content.get("status", {}))

    def as_written(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True)

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Cancelled")

    @property
    def is_settled(self) -> bool:
        return self.reason in ("Succeeded", "Cancelled", "Invalid", "Removed")

    def mirroring(self, view: RunView, generation: int) -> Self:
        """This status, updated from the run's status at the hub."""
        status, plotted = view.status, view.status.plotted
        score = plotted.scalars.get("val/macroF1") if plotted else None
        fields = {
            "run": view.requested.request.id,
            "stage": status.stage if status.request else None,
            "percent": int(100 * status.progress) if view.state in ("Running", "Waiting") else None,
            "round": plotted.round if plotted else None,
            "macro_f1": None if score is None else round(score, 3),
            "news": status.news,
            "sites": len(status.sites) or self.sites,  # the hub lists them only while the run goes on
            "troubles": status.troubles or None,
        }
        return self.model_copy(update=fields).saying(view.state, view.state, view.message, generation)

    def saying(self, phase: str, reason: str, message: str | None, generation: int) -> Self:
        """This status with a new phase, reason and message, and the conditions that follow from them."""
        holds = {"Accepted": self.run is not None} | {name: phase == name for name in MIRRORED}
        since = {(old.type, old.status): old.last_transition_time for old in self.conditions}
        conditions = [
            Condition(
                type=name,
                status=str(is_so),
                reason=reason,
                message=message or "",
                observed_generation=generation,
                last_transition_time=since.get((name, str(is_so))) or timestamp(),
            )
            for name, is_so in holds.items()
        ]
        fields = {"phase": phase, "reason": reason, "message": message}
        return self.model_copy(update={**fields, "observed_generation": generation, "conditions": conditions})


class Event(NamedTuple):
    reason: str
    message: str

    @property
    def type(self) -> str:
        return "Warning" if self.reason in ALARMING else "Normal"


def events_between(before: Status, after: Status) -> list[Event]:
    """Returns the events for a change of status. A new message alone makes none, as messages count seconds."""
    events = []
    if after.run and not before.run:
        events.append(Event("Submitted", f"The hub has the run, as {after.run}."))
    if after.news and after.news != before.news:
        events.append(Event("RoundEnded", after.news))
    if after.reason != before.reason:
        events.append(Event(after.reason, after.message or f"The run's phase is {after.phase}."))
    return events


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
