"""What every step of one run shares (its identity, connection and progress), and the wait for its sites at the start.

Nothing here needs to be stored, as a replay of the journal sets it all again.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from fedcore.bus.events import Event
from fedcore.bus.hub_side import HubSide
from fedcore.bus.journal import Participation
from fedcore.bus.messages import Awaited, EarlierSplits, Fold, Plotted, RunStatus
from fedcore.core.aio import until_set
from fedcore.core.errors import by_reason, listing
from fedcore.federation.presence import Presence
from fedcore.spec.experiment import Spec

MAX_SHOWN = 100  # sites in a status
PATIENCE = 5.0  # seconds before the wait is worth a message


@dataclass
class Stage:
    """A run's progress, for display. No decision depends on it."""

    name: str = "Starting"
    done: int = 0
    total: int = 1  # parts, such as rounds
    title: str | None = None  # of the part under way, as in "Round 7"
    current: float = 0  # the share of that part that is done
    waiting: str | None = None

    @property
    def progress(self) -> float:
        return min(1, (self.done + self.current) / self.total)


@dataclass
class Run:
    """A coordinator's state for one run, in memory."""

    id: str
    spec: Spec
    hub: HubSide
    presence: Presence
    most_asks: int | None = None  # the attempts allowed to a site whose failures may be transient
    name: str | None = None  # the Experiment's
    is_proposed: bool = False
    stage: Stage = field(default_factory=Stage)
    status_line: str | None = None
    plotted: Plotted | None = None
    checks_passed: bool = False
    is_replaying: bool = True  # until it comes to a round that is still open
    sites: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)  # the sites that missed the last round that waited for them
    still_open: list[int] = field(default_factory=list)  # the orders of tasks that outlive their round
    secure_sum_steps: dict[str, str] = field(default_factory=dict)  # by key: the step that records the sum's sites
    public_keys: dict[str, bytes] = field(default_factory=dict)  # by site, for pairwise masks
    faults: dict[str, tuple[str, str]] = field(default_factory=dict)  # a site's last rejection: the task, and why
    data_seals: dict[str, str] = field(default_factory=dict)  # of what each site had when it was counted
    earlier_splits: EarlierSplits | None = None
    fold: Fold | None = None  # the fold of a cross-validation that is under way
    check: int | None = None  # the number of the drift check that is under way
    is_resting: bool = False  # whether it waits for its next drift check, which does not count as a stall
    on_event: Callable[[Event], None] = lambda event: None  # called with each event that this coordinator publishes
    position: tuple[str, float] = ("", 0)  # the latest round's key, and how far its sites have come
    awaited: list[str] = field(default_factory=list)  # the sites that this round waits for

    def candidates(self) -> list[str]:
        """The sites that are online, have the dataset and are not excluded."""
        excluded = self.spec.participation.exclude or []
        return [site for site in self.presence.offering(self.spec.dataset) if site not in excluded]

    def is_out_of_reach(self, site: str) -> bool:
        """Whether the site is offline, or its owner has not approved the run yet."""
        return self.presence.is_away(site) or self.presence.holds(site, self.id)

    def awaited_sites(self) -> list[str]:
        """Lines that say what the sites that the latest round waits for are doing."""
        return by_reason({site: self.presence.describe(site, self.id) for site in self.awaited})

    def note(self, task: str, participation: Participation, excused: Collection[str] = ()) -> None:
        """Updates `absent` and `faults` from a round that has closed.

        Only a round that waited for a site can make it absent. If the round did not, it may just have been restarting.
        """
        missed = participation.missing.keys() - set(excused)
        self.absent = (self.absent - {*participation.counted, *participation.rejected}) | missed
        self.faults |= {site: (task, why) for site, why in participation.rejected.items()}
        for site in participation.counted:
            if self.faults.get(site, (None,))[0] == task:
                del self.faults[site]

    def status(self, request: int) -> RunStatus:
        troubles = {site: why for site in self.sites if (why := self._trouble(site))}
        shown = sorted(sorted(self.sites, key=lambda site: (site not in troubles, site))[:MAX_SHOWN])
        awaited = sorted(self.awaited, key=lambda site: (site not in troubles, site))[:MAX_SHOWN]
        return RunStatus(
            request=request,
            state="Running",
            stage=self.stage.name,
            done=self.stage.done,
            total=self.stage.total,
            progress=self.stage.progress,
            waiting=self.hub.js.trouble or self.stage.waiting,
            news=self.status_line,
            plotted=self.plotted,
            sites={site: troubles.get(site) or self.presence.describe(site, self.id) for site in shown},
            versions={site: self.presence.version(site) for site in shown},
            troubles=by_reason(troubles),
            awaited=[self._awaited(site) for site in awaited] or None,
            more_awaited=len(self.awaited) - len(awaited) or None,
            checks_passed=self.checks_passed,
        )

    def _awaited(self, site: str) -> Awaited:
        found = self.presence.awaited(site, self.id)
        if found.cause == "idle" and site in self.faults:
            return Awaited(site=site, cause="trouble", reason=self.faults[site][1])
        return found

    def _trouble(self, site: str) -> str | None:
        return self.presence.trouble(site, self.id) or (self.faults[site][1] if site in self.faults else None)


async def wait_for_sites(run: Run) -> list[str]:
    """Waits for as many sites as the Experiment wants, or after the deadline for a quorum. Others can join later."""
    presence, participation, began = run.presence, run.spec.participation, time.monotonic()
    wanted = max(participation.sites, participation.quorum or 1)
    while True:
        changed, here, waited = presence.changed, run.candidates(), time.monotonic() - began
        needed = (participation.quorum or wanted) if waited > participation.deadline_seconds else wanted
        if len(here) >= needed and presence.has_heard_all:
            return here
        run.stage = Stage("Waiting for the sites", min(len(here), wanted), wanted)
        if waited > PATIENCE:
            lacks = f'It has no dataset called "{run.spec.dataset}".'
            reasons = {
                site: presence.trouble(site) or ("It is joining." if presence.offers(site, run.spec.dataset) else lacks)
                for site in sorted({*presence.sites()} - {*here})
            }
            others = by_reason(reasons | dict.fromkeys(participation.exclude or [], "It is excluded."))
            headline = f"The run is waiting: {len(here)} of {needed} needed sites are here."
            run.stage.waiting = " ".join([headline, *others])
        await until_set(changed, 0.25)


async def wait_for_approvals(run: Run, sites: list[str]) -> list[str]:
    """Waits for the owners' decisions, and returns the sites that were undecided at first. It skips offline sites."""

    def holding() -> list[str]:
        return [site for site in sites if run.presence.holds(site, run.id) and not run.presence.is_away(site)]

    held, deadline = holding(), time.monotonic() + run.spec.participation.deadline_seconds
    while (undecided := holding()) and time.monotonic() < deadline:
        run.awaited = undecided
        run.stage.waiting = f'Waiting for "fedcore site approve site.yaml {run.id}" at {listing(undecided)}.'
        await until_set(run.presence.changed, 0.25)
    run.stage.waiting, run.awaited = None, []
    return held
