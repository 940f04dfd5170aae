"""`make chaos`: seeded runs on a real cluster, with faults in every phase. The status is 1 if a check fails."""

import argparse
import asyncio
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

from fedcore.local.nats_server import find_server, server_version
from fedcore.logs import log_nothing
from tests.chaos.cluster import cluster
from tests.chaos.trial import plan, scenario_of, trial, write_datasets

RESULTS = Path("build/chaos").absolute()


async def main(options):
    server = Path(os.environ.get("FEDCORE_TEST_SECOND_SERVER") or find_server(print))
    if server_version(server) < (2, 10):
        sys.exit("A cluster needs nats-server 2.10 or later. Set FEDCORE_TEST_SECOND_SERVER to one.")
    folder = RESULTS / f"from-{options.first}"
    shutil.rmtree(folder, ignore_errors=True)
    undisturbed, outcomes = {}, []
    async with cluster(server, folder, write_datasets(folder / "data"), options.break_cas) as hub:
        await trial(hub, "warm-up", "full quorum")  # or the steps' lengths would be those of importing torch
        for seed in range(options.first, options.first + options.runs):
            if (scenario := scenario_of(seed)) not in undisturbed:
                undisturbed[scenario] = await trial(hub, scenario.replace(" ", "-"), scenario)
                assert not undisturbed[scenario].complaints, undisturbed[scenario].complaints
            faults = plan(seed, options.faults, undisturbed[scenario])
            outcomes.append(outcome := await trial(hub, f"seed-{seed}", scenario, faults, undisturbed[scenario]))
            row = {"seed": seed, "scenario": scenario, "faults": outcome.faults, "complaints": outcome.complaints}
            with (folder / "results.jsonl").open("a") as results:
                print(json.dumps(row), file=results)
            verdict = "".join(f"\n  {complaint}" for complaint in outcome.complaints) or " passed"
            print(
                f"Seed {seed}, {scenario}: {len(outcome.faults)} faults, {outcome.seconds:.0f} s:{verdict}", flush=True
            )
            if outcome.summary is None:
                break  # an unfinished run would disturb the next
    faults = [fault for outcome in outcomes for fault in outcome.faults]
    print(dict(Counter(f"{fault['fault']} {fault['victim'].partition('-')[0]}" for fault in faults).most_common()))
    print(dict(Counter(fault["phase"] for fault in faults).most_common()))
    failed = sum(bool(outcome.complaints) for outcome in outcomes)
    print(f"{len(faults)} faults in {len(outcomes)} runs, of which {failed} failed. The logs are in {folder}.")
    return int(failed > 0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed, to repeat a run or go on from one")
parser.add_argument("--runs", type=int, default=30)
parser.add_argument("--faults", type=int, default=10, help="in each run")
parser.add_argument("--break-cas", action="store_true", help="take the journal's compare-and-set out")
log_nothing()
sys.exit(asyncio.run(main(parser.parse_args())))
