"""`make chaos`: seeded runs of real processes, with faults in every phase. The status is 1 if a check fails."""

import argparse
import asyncio
import json
import os
import shutil
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from fedcore.core.logs import log_nothing
from fedcore.local.nats_server import find_server
from tests.chaos.cluster import COORDINATORS, cluster
from tests.chaos.faults import PROCESS_FAULTS, stall_commit
from tests.chaos.launcher import launcher_trial
from tests.chaos.standing_hub import standing_hub
from tests.chaos.storage_faults import AT_A_SINGLE_NODE, AT_ANY_HUB, AT_SITES
from tests.chaos.trial import SCENARIOS, plan, trial

MENUS = {"cluster": [*PROCESS_FAULTS, *AT_SITES, *AT_ANY_HUB], "hub": [*AT_SITES, *AT_ANY_HUB, *AT_A_SINGLE_NODE]}
TURNS = {  # the scenarios that each part's seeds take in turn
    "cluster": ["full quorum", "full quorum", "secure concepts", "secure dropouts", "partial quorum", "fedbuff"],
    "hub": ["secure provenance", "secure concepts"],
    "launcher": ["full quorum"],
}
RUNS = {"cluster": 12, "hub": 12, "launcher": 8}
IN_A_NAMESPACE = "FEDCORE_CHAOS_NAMESPACE"


async def trials_on_a_hub(part, server, folder, seeds, options):
    """Yields each seed's outcome. The rig is set up anew after a run that did not end, or that damaged the hub."""
    seeds, undisturbed = list(seeds), {}
    menu = [choice for choice in MENUS[part] if not options.only or choice[0].__name__ in options.only]
    while seeds:
        place = folder / f"from-{seeds[0]}"
        async with cluster(server, place, options.break_cas) if part == "cluster" else standing_hub(place) as rig:
            while seeds:
                seed = seeds.pop(0)
                scenario = options.scenario or TURNS[part][seed % len(TURNS[part])]
                if scenario not in undisturbed:
                    undisturbed[scenario] = await trial(rig, scenario.replace(" ", "-"), scenario)
                    assert not undisturbed[scenario].complaints, undisturbed[scenario].complaints
                faults = plan(seed, options.faults, undisturbed[scenario], menu)
                # A stalled commit does harm only if another coordinator takes the same step meanwhile.
                if options.only == [stall_commit.__name__]:
                    faults = [(12, 0, [(stall_commit, COORDINATORS)], 0, 0)]
                outcome = await trial(rig, f"seed-{seed}", scenario, faults, undisturbed[scenario])
                yield seed, scenario, outcome
                if outcome.summary is None or any(
                    fault["fault"] == "damage" and fault["victim"] == "hub" for fault in outcome.faults
                ):
                    break


async def trials_of_the_launcher(part, server, folder, seeds, options):
    scenario = options.scenario or TURNS[part][0]
    undisturbed = launcher_trial(folder / "undisturbed", scenario)
    assert not undisturbed.complaints, undisturbed.complaints
    for seed in seeds:
        yield (
            seed,
            scenario,
            launcher_trial(folder / f"seed-{seed}", scenario, seed, options.faults, undisturbed, options.only),
        )


async def main(options):
    if options.without_sync:  # the oldest server cannot sync
        os.environ["FEDCORE_NATS_SERVER"] = os.environ["FEDCORE_TEST_SECOND_SERVER"]
        os.environ["PYTHONPATH"] = str(Path(__file__).parent / "without_sync")
    os.environ["FEDCORE_NATS_SERVER"] = str(server := find_server(print))
    outcomes = []
    for part in options.part or TURNS:
        shutil.rmtree(folder := options.out.absolute() / f"{part}-{options.first}", ignore_errors=True)
        seeds = range(options.first, options.first + (options.runs or RUNS[part]))
        trials = trials_of_the_launcher if part == "launcher" else trials_on_a_hub
        async for seed, scenario, outcome in trials(part, server, folder, seeds, options):
            outcomes.append(outcome)
            row = {"seed": seed, "scenario": scenario, **asdict(outcome), "summary": None, "commits": None}
            with (folder / "results.jsonl").open("a") as results:
                print(json.dumps(row), file=results)
            verdict = "".join(f"\n  {complaint}" for complaint in outcome.complaints) or " passed"
            print(
                f"{part}, seed {seed}, {scenario}: {len(outcome.faults)} faults, {outcome.seconds:.0f} s:{verdict}",
                flush=True,
            )
    return sum_up(outcomes, options.out)


def sum_up(outcomes, folder):
    faults = [fault for outcome in outcomes for fault in outcome.faults]
    print(dict(Counter(f"{fault['fault']} {fault['victim'].partition('-')[0]}" for fault in faults).most_common()))
    print(dict(Counter(fault["phase"] for fault in faults).most_common()))
    print("Advice followed:", dict(Counter(words for outcome in outcomes for words in outcome.advice)))
    print("Runs that reported a loss:", dict(Counter(kind for outcome in outcomes for kind in outcome.losses)))
    failed = sum(bool(outcome.complaints) for outcome in outcomes)
    print(f"{len(faults)} faults in {len(outcomes)} runs, of which {failed} failed. The logs are in {folder}.")
    return int(failed > 0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--part", action="append", choices=list(TURNS), help="by default, all")
parser.add_argument("--first", type=int, default=0, help="the first seed, to repeat a run or go on from one")
parser.add_argument("--runs", type=int, help="of each part")
parser.add_argument("--faults", type=int, default=10, help="in each run")
parser.add_argument("--only", action="append", help="a kind of fault")
parser.add_argument("--scenario", choices=list(SCENARIOS))
parser.add_argument("--break-cas", action="store_true", help="take the journal's compare-and-set out")
parser.add_argument("--without-sync", action="store_true", help="take every sync out")
parser.add_argument("--out", type=Path, default=Path("build/chaos"))
arguments = parser.parse_args()
if not os.environ.get(IN_A_NAMESPACE):  # so that its disks go when it does, however it ends
    if os.geteuid():
        sys.exit("The chaos suite mounts disks of its own, and so needs root.")
    command = ["unshare", "--mount", sys.executable, "-m", "tests.chaos", *sys.argv[1:]]
    os.execvpe(command[0], command, os.environ | {IN_A_NAMESPACE: "yes"})
log_nothing()
sys.exit(asyncio.run(main(arguments)))
