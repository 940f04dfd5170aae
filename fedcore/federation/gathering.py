"""The start of a run: waiting until enough sites that have its dataset are about."""

import time

from fedcore.errors import by_reason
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
