"""What must hold after a run, whatever was done to it. Each check yields its complaints."""

import asyncio
from collections import Counter, defaultdict
from itertools import islice

from fedcore.bus.streams import stored_steps
from fedcore.hub.cleanup import END, RESULTS, SWEEP_EVERY

# What cannot be rebuilt, and the only parts of the summary that may then differ.
SPOILS = {"Running": ("provenance", "warnings"), "Maps": ("monitor", "warnings")}


def nothing_lost(journal, witness):
    standing = {committed.sequence: (step, committed.entry.digest) for step, committed in journal}
    for record in witness.said("committed"):
        if standing.get(record["sequence"]) != (record["step"], record["digest"]):
            yield f"lost: {record['step']} was committed at {record['sequence']}, and is not there"


def nothing_twice(journal):
    passes = defaultdict(list)
    for step, committed in journal:
        passes[step].append(committed.entry.passes)
    for step, found in passes.items():
        if found not in ([0], list(range(1, len(found) + 1))):
            yield f"applied twice: {step} has entries for passes {found}"
    updates = Counter(
        (site, int(step.split(".")[1]) - staleness)
        for step, committed in journal
        if committed.entry.attendance
        for site, staleness in committed.entry.attendance.staleness.items()
    )
    yield from (f"applied twice: {site}'s update from round {n}" for (site, n), times in updates.items() if times > 1)


def no_work_repeated(witness, excused=()):
    """Checks that no site computed a step twice, except the `excused` ones, which have lost files."""
    done = Counter((said["site"], said["step"]) for said in witness.said("computed") if said["site"] not in excused)
    yield from (f"repeated: {site} computed {step} {times} times" for (site, step), times in done.items() if times > 1)


def same_results(summary, undisturbed, but=()):
    for key in (key for key in undisturbed if key not in ("name", *but)):
        yield from islice(_differences(_comparable(summary[key]), _comparable(undisturbed[key]), key), 1)


def _differences(found, expected, path):
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key in expected:
            yield from _differences(found[key], expected[key], f"{path}.{key}")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from _differences(*pair, f"{path}.{index}")
    elif found != expected:
        yield f"differs: {path} is {found!s:.300}, not {expected!s:.300}"


def _comparable(part):
    """Removes the run's id from part of a summary, and the records of lost state, which `losses_are_told` checks."""
    if isinstance(part, dict):
        return {key: _comparable(value) for key, value in part.items() if key not in ("run", "lost")}
    return list(map(_comparable, part)) if isinstance(part, list) else part


def reported_losses(summary):
    """The kinds of state that sites have lost for good, each of which the report must mention."""
    return {kind for step in summary["steps"] for kinds in step.get("lost", {}).values() for kind in kinds} & {*SPOILS}


def losses_are_told(summary):
    for step in summary["steps"]:
        for site, kinds in step.get("lost", {}).items():
            if {*kinds} & {*SPOILS} and not any(f"{site} lost" in warning for warning in summary["warnings"]):
                yield f"untold: {site} lost {kinds} in {step['step']}"


async def leftovers(link, run):
    for _ in range(int(3 * SWEEP_EVERY)):
        left = [step async for step in stored_steps(link) if step.run == run and step.scope not in (END, RESULTS)]
        if not left:
            break
        await asyncio.sleep(1)
    return [f"left behind: {step.scope} in {step.stream}" for step in left]
