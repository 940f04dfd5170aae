"""One seeded run with faults, and its verdict.

The seed decides each fault's kind, length and place, and the place is drawn phase by phase from an undisturbed run.
The operating system still decides how things interleave, so a seed repeats a plan and not an execution.
"""

import asyncio
import random
import shutil
import time
from dataclasses import dataclass, field
from itertools import pairwise

from fedcore.local.pulling import results_of
from fedcore.report.summary import summarise
from fedcore.spec.experiment import Experiment
from fedcore.waiting import alongside
from tests.chaos import checks
from tests.chaos.cluster import COORDINATORS, NODES, WORKERS
from tests.chaos.faults import MENU
from tests.chaos.witness import Witness, phase_of
from tests.pictures import write_classes

TIME_LIMIT = 400
TRAIN = {"rounds": 4, "localEpochs": 2}
CONCEPTS = {"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28, "named": 0, "restarts": 1}
SCENARIOS = {
    "full quorum": {"train": TRAIN},
    "partial quorum": {"train": TRAIN, "participation": {"sites": 3, "quorum": 2, "deadline": "3s"}},
    "fedbuff": {"train": {"rounds": 8, "strategy": "fedbuff", "stalenessCap": 3}},
}


def write_datasets(folder):
    return {name: write_classes(folder / name, {"cat": 20, "dog": 20}, seed=n) for n, name in enumerate(WORKERS)}


def scenario_of(seed):
    return {4: "partial quorum", 5: "fedbuff"}.get(seed % 6, "full quorum")


@dataclass
class Outcome:
    seconds: float = 0
    summary: dict = None
    commits: list = field(default_factory=list)  # each one's step, and how long it was in coming
    faults: list = field(default_factory=list)
    complaints: list = field(default_factory=list)


def plan(seed, count, undisturbed, menu=MENU):
    """For each fault: after how many commits and how much longer, what, to whom, and for how long."""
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


async def trial(hub, name, scenario, faults=(), undisturbed=None, concepts=CONCEPTS):
    spec = {"dataset": "data", "model": {"name": "small_cnn"}, "participation": {"sites": 3}, "concepts": concepts}
    experiment = Experiment.model_validate({"metadata": {"name": name}, "spec": spec | SCENARIOS[scenario]})
    shutil.rmtree(hub.folder / "cache", ignore_errors=True)
    witness, outcome, control, began = Witness(hub.folder / "logs"), Outcome(), hub.control, time.monotonic()
    await control.submit(experiment)
    run, struck = (await control.find(name)).requested.request.id, {}

    async def listen():
        while True:
            witness.listen(run)
            await asyncio.sleep(0.005)

    try:
        async with asyncio.timeout(TIME_LIMIT), alongside(listen(), _inject(hub, witness, faults, struck, outcome)):
            async for standing in control.follow(name):
                if standing.has_ended or standing.status.failure:
                    break
    except TimeoutError:
        outcome.complaints.append(f"never ended: {standing.status}")
    outcome.seconds = time.monotonic() - began
    await asyncio.gather(*struck.values())
    if standing.status.failure:
        outcome.complaints.append(f"failed: {standing.status.failure.message}")
    if standing.status.results:
        outcome.summary = summarise(await results_of(control, standing))
        outcome.complaints += await checks.leftovers(control.hub.link, run)
        if undisturbed and scenario == "full quorum":
            outcome.complaints += checks.same_results(outcome.summary, undisturbed.summary)

    journal = [entry async for entry in control.hub.journal(run).entries()]
    witness.listen(run)
    outcome.complaints += [*checks.nothing_lost(journal, witness), *checks.nothing_twice(journal)]
    outcome.complaints += [*checks.no_work_repeated(witness), *witness.tracebacks]
    outcome.complaints += [
        f"{name} died" for name, process in hub.processes.running.items() if process.poll() is not None
    ]
    timeline = [("", began), *(commit for _, commit in sorted(witness.commits.items()))]
    outcome.commits = [(step, max(0, at - before)) for (_, before), (step, at) in pairwise(timeline)]
    return outcome


async def _inject(hub, witness, faults, struck, outcome):
    for at, later, menu, which, seconds in faults:
        while len(witness.commits) < at:  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        await asyncio.sleep(later if len(witness.commits) == at else 0)
        while not (choice := _choose(menu, which, witness.holder, struck)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        last = witness.commits[max(witness.commits)][0] if witness.commits else ""
        if last == "end":
            return
        fault, victim = choice
        struck[victim] = asyncio.create_task(fault(hub, victim, seconds))
        outcome.faults.append({"fault": fault.__name__, "victim": victim, "after": last, "phase": phase_of(last)})


def _choose(menu, which, holder, struck):
    """The first on the menu that has a victim who is well. Two of the three nodes always are, or no store could be."""
    ill = {victim for victim, fault in struck.items() if not fault.done()}
    for fault, group in menu:
        well = [victim for victim in group if victim not in ill]
        if well and not (group is NODES and len(well) < len(NODES)):
            return fault, holder if group is COORDINATORS and holder in well else well[int(which * len(well))]
    return None
