"""One seeded run with faults, and its verdict.

The seed decides each fault's kind, length and place, and the place is drawn phase by phase from an undisturbed run.
The operating system still decides how things interleave, so a seed repeats a plan and not an execution.
"""

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise

from fedcore.core.aio import alongside
from fedcore.runs.summary import summarise
from fedcore.spec.experiment import Experiment
from tests.chaos import checks
from tests.chaos.cluster import COORDINATORS, NODES
from tests.chaos.keeper import Keeper
from tests.chaos.rig import HUB, WORKERS
from tests.chaos.storage_faults import cut_power, damage, restore_backup, wipe, wipe_and_change_data
from tests.chaos.witness import Witness, phase_of

TIME_LIMIT = 900
TRAIN = {"rounds": 4, "localEpochs": 2}
CONCEPTS = {"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28, "named": 0, "restarts": 1}
PLAIN = {"concepts": CONCEPTS, "privacy": {"secureAggregation": False}}
SCENARIOS = {
    "full quorum": {"train": TRAIN, **PLAIN},
    "partial quorum": {"train": TRAIN, "participation": {"sites": 3, "quorum": 2, "deadline": "3s"}, **PLAIN},
    "fedbuff": {"train": {"rounds": 8, "strategy": "fedbuff", "stalenessCap": 3}, **PLAIN},
    "training": {"train": TRAIN, "privacy": PLAIN["privacy"]},
    "secure concepts": {"train": TRAIN, "concepts": CONCEPTS},
    "secure dropouts": {"train": TRAIN, "participation": {"sites": 3, "quorum": 2, "deadline": "3s"}},
    "secure provenance": {"train": TRAIN | {"rounds": 12}, "monitor": {"probeImages": 3}, "provenance": {}},
}
DEPEND_ON_TIMING = ("partial quorum", "secure dropouts", "fedbuff")
TAKE_THE_HUB_BACK = (restore_backup.__name__, damage.__name__)
TAKE_FILES = (cut_power.__name__, wipe.__name__, wipe_and_change_data.__name__, damage.__name__)


@dataclass
class Outcome:
    seconds: float = 0
    summary: dict = None
    commits: list = field(default_factory=list)  # each one's step, and how long it was in coming
    faults: list = field(default_factory=list)
    advice: list = field(default_factory=list)  # the messages' advice that was followed
    losses: list = field(default_factory=list)  # the kinds of lost state that the report mentions
    complaints: list = field(default_factory=list)


def experiment_of(name, scenario):
    spec = {"dataset": "data", "model": {"name": "small_cnn"}, "participation": {"sites": 3}}
    return Experiment.model_validate({"metadata": {"name": name}, "spec": spec | SCENARIOS[scenario]})


def plan(seed, count, undisturbed, menu):
    """Draws each fault: the commits and the delay before it, its kinds in order of preference, victim and length."""
    draw, by_phase = random.Random(seed), {}
    for index, (step, _) in enumerate(undisturbed.commits):
        by_phase.setdefault(phase_of(step), []).append(index)
    phases = draw.sample(sorted(by_phase), len(by_phase)) * count
    places = sorted(draw.choice(by_phase[phase]) for phase in phases[:count])
    return [
        (
            at,
            draw.uniform(0, 0.8 * undisturbed.commits[at][1]),
            draw.sample(menu, len(menu)),
            draw.random(),
            draw.uniform(0.5, 9),
        )
        for at in places
    ]


async def trial(rig, name, scenario, faults=(), undisturbed=None):
    for site in WORKERS:
        rig.wipe(site)
    witness, outcome, struck, began = Witness(rig.folder / "logs"), Outcome(), {}, time.monotonic()
    keeper = Keeper(rig, experiment_of(name, scenario), lambda victim: victim in _ill(struck))

    async def listen():
        while True:
            if keeper.runs:
                witness.listen(keeper.runs)
            await asyncio.sleep(0.02)

    try:
        async with asyncio.timeout(TIME_LIMIT), alongside(listen(), _inject(rig, witness, faults, struck, outcome)):
            results = await keeper.results()
    except TimeoutError:
        outcome.complaints.append(f"never ended: {keeper.view.message}, {keeper.view.status}")
        return outcome
    finally:
        keeper.put_the_data_back()
        outcome.seconds, outcome.advice = time.monotonic() - began, keeper.advice
    await asyncio.gather(*struck.values())
    if results is None:
        outcome.complaints.append(f"stopped, and its advice was {keeper.advice[-1]}")
        return outcome

    outcome.summary = summarise(results)
    outcome.losses = sorted(checks.reported_losses(outcome.summary))
    outcome.complaints += await checks.leftovers(rig.control.hub.js, keeper.runs[-1])
    journal = [entry async for entry in rig.control.hub.journal(keeper.runs[-1]).entries()]
    witness.listen(keeper.runs)
    outcome.complaints += _complaints(outcome, journal, witness, None if scenario in DEPEND_ON_TIMING else undisturbed)
    outcome.complaints += [f"{name} died" for name, one in rig.processes.running.items() if one.poll() is not None]
    timeline = [("", began), *(commit for _, commit in sorted(witness.commits.items()))]
    outcome.commits = [(step, max(0, at - before)) for (_, before), (step, at) in pairwise(timeline)]
    return outcome


def _complaints(outcome, journal, witness, undisturbed):
    """Yields the failed checks. Only a restored or damaged hub may lose steps, and only lost files repeat work."""
    went_back = any(one["victim"] == HUB and one["fault"] in TAKE_THE_HUB_BACK for one in outcome.faults)
    lost_files = {one["victim"] for one in outcome.faults if one["fault"] in TAKE_FILES} - {HUB}
    yield from (*checks.nothing_twice(journal), *checks.losses_are_told(outcome.summary), *witness.tracebacks)
    if not went_back:
        yield from (*checks.nothing_lost(journal, witness), *checks.no_work_repeated(witness, excused=lost_files))
    if not went_back and all(one["fault"] not in TAKE_FILES[1:] for one in outcome.faults):
        yield from (f"lost {kind}, though no file was wiped or damaged" for kind in outcome.losses)
    if undisturbed:
        spoilt = [key for kind in outcome.losses for key in checks.SPOILS[kind]]
        repeated = ["steps"] if went_back or lost_files else []  # which lists each try of a step
        yield from checks.same_results(outcome.summary, undisturbed.summary, but=[*spoilt, *repeated])


async def _inject(rig, witness, faults, struck, outcome):
    for at, later, menu, which, seconds in faults:
        while len(witness.commits) < at:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(later if len(witness.commits) == at else 0)
        while not (choice := _choose(menu, which, witness, struck)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        last = witness.commits[max(witness.commits)][0] if witness.commits else ""
        if last == "end":
            return
        fault, victim = choice
        outcome.faults.append({"fault": fault.__name__, "victim": victim, "after": last, "phase": phase_of(last)})
        struck[victim] = asyncio.create_task(
            _strike(rig, fault, victim, seconds, outcome.faults[-1]), name=fault.__name__
        )


async def _strike(rig, fault, victim, seconds, record):
    if hit := await fault(rig, victim, seconds):
        record["hit"] = hit


def _choose(menu, which, witness, struck):
    """Returns the first fault on the menu that may strike now, and a victim that no other fault affects."""
    ill = _ill(struck)
    for fault, group in menu:
        if (well := [victim for victim in group if victim not in ill]) and _may_strike(fault, group, witness, struck):
            holder = witness.holder
            return fault, holder if group is COORDINATORS and holder in well else well[int(which * len(well))]
    return None


def _may_strike(fault, group, witness, struck):
    """Whether a fault may strike now. Two of the three nodes must stay up, and data changes only after the census."""
    ill = _ill(struck)
    if fault is wipe_and_change_data:
        return HUB not in ill and any(step.startswith("train") for step, _ in witness.commits.values())
    if group == [HUB]:
        is_changed = any(struck[victim].get_name() == wipe_and_change_data.__name__ for victim in ill)
        return not is_changed and ill <= {*WORKERS}
    return group is WORKERS or not (HUB in ill or (group is NODES and ill & {*NODES}))


def _ill(struck):
    return {victim for victim, fault in struck.items() if not fault.done()}
