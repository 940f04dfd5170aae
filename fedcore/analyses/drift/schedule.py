"""A run that trains nothing, and has the sites test their new data for drift at intervals."""

import time

from fedcore.analyses.drift.reference import Reference
from fedcore.analyses.drift.tasks import CheckForDrift
from fedcore.bus.events import DriftChecked, SiteDrift
from fedcore.core.errors import listing
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.spec.drift import DriftSpec


class Schedule(Value):
    sites: list[str]  # all that have been asked so far. One that is away is listed as not checked.
    latest: DriftChecked | None = None


async def check_on_schedule(fed: Federation, spec: DriftSpec, model: Classifier, reference: Reference) -> Schedule:
    task = CheckForDrift(model=model, reference=reference)

    async def announce(check: DriftChecked) -> None:
        fed.set_status_line(in_words(check))
        await fed.publish(f"check.{check.number}", check)

    async def check(step: Federation, state: Schedule) -> Schedule:
        number = state.latest.number + 1 if state.latest else 1
        if state.latest:
            await announce(state.latest)
            fed.announce("Waiting for the next check", number - 1, spec.checks or 1)
            await fed.rest_until(state.latest.time + spec.every_seconds)
        fed.announce("Checking for drift", number - 1, spec.checks or 1, f"Check {number}")
        asked = step.among([*state.sites, *(await step.newcomers("newcomers", state.sites)).sites])
        fed.read_afresh(number)
        found, took_part = await asked.collect("drift", task, "deadline"), await asked.participation("drift")
        latest = DriftChecked(
            number=number,
            time=time.time(),
            sites={site: SiteDrift(**drift.as_written()) for site, drift in found.items()},
            unchecked=took_part.missing | took_part.rejected,
        )
        return Schedule(sites=asked.sites, latest=latest)

    first = Schedule(sites=(await fed.gathered()).sites)
    fed.mark_checks_passed()
    end = await fed.loop(
        "checks", first, check, lambda state: bool(state.latest and state.latest.number == spec.checks)
    )
    assert end.latest
    await announce(end.latest)
    return end


def in_words(check: DriftChecked) -> str:
    same = sorted(check.sites.keys() - set(check.drifted))
    parts = {"The data has drifted at": check.drifted, "No drift was found at": same, "Not checked:": check.unchecked}
    return " ".join(
        [f"Check {check.number}.", *(f"{what} {listing(sites)}." for what, sites in parts.items() if sites)]
    )
