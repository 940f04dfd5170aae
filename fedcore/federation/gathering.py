"""The start of a run: waiting until enough sites that have its dataset are about."""

import time

from fedcore.errors import by_reason, listing
from fedcore.federation.run import Run, Stage
from fedcore.waiting import until_set

PATIENCE = 5.0  # seconds before the wait is worth a message


async def gather(run: Run) -> list[str]:
    """All that are wanted, or after the deadline a quorum. Sites that come later can still join."""
    presence, participation, began = run.presence, run.spec.participation, time.monotonic()
    wanted = max(participation.sites, participation.quorum or 1)
    while True:
        news, here, waited = presence.news, run.candidates(), time.monotonic() - began
        needed = participation.quorum or wanted if waited > participation.deadline_seconds else wanted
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
            run.stage.waiting = " ".join(
                [f"The run is waiting: {len(here)} of {needed} needed sites are here.", *others]
            )
        await until_set(news, 0.25)


async def wait_for_approvals(run: Run, sites: list[str]) -> list[str]:
    """Those of the sites that held the run at first. One that goes away is not waited for."""

    def holding() -> list[str]:
        return [site for site in sites if run.presence.holds(site, run.id) and not run.presence.is_away(site)]

    held, deadline = holding(), time.monotonic() + run.spec.participation.deadline_seconds
    while (undecided := holding()) and time.monotonic() < deadline:
        run.stage.waiting = f'Waiting for "fedcore site approve site.yaml {run.id}" at {listing(undecided)}.'
        await until_set(run.presence.news, 0.25)
    run.stage.waiting = None
    return held
