"""Runs the named benchmarks, or all, and updates build/bench.json. A ratio above 1 means that fedcore is ahead."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

from fedcore.core.errors import suggestion
from fedcore.core.files import write_whole
from fedcore.local.cores import thread_limits, usable_cores

BENCHMARKS = ["segmentation", "round-overhead", "server-memory", "simulation", "site-training", "tcav", "trace"]
BENCHMARKS += ["compression", "scaling", "checking", "recovery", "endurance", "dropout", "asynchrony"]
BENCHMARKS += ["monitoring", "robustness", "backbones", "fundus", "odir", "localisation", "flips", "stamps", "names"]
BENCHMARKS += ["pooled", "newcomer", "superpixels", "qualities", "secure", "noise", "groups", "coverage", "copies"]
BENCHMARKS += ["shortcuts", "planted", "recipes", "case-mix", "labels", "tcav-repeats", "lora"]
BENCHMARKS += ["dice", "volume-memory", "drift", "paired", "console", "sharing", "demo", "whole-run", "dry-run"]
BENCHMARKS += ["concept-tracing", "trap"]  # trap comes last, as it stops until someone has picked its artefacts
RESULTS = Path("build/bench.json")

os.environ.update(thread_limits(usable_cores()))
for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        sys.exit(f'There is no benchmark "{name}". {suggestion(name, BENCHMARKS)}')
    for row in import_module(f"benchmarks.{name.replace('-', '_')}").measure():
        print(json.dumps(row), flush=True)
        earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
        write_whole(RESULTS, json.dumps([*(old for old in earlier if old["name"] != row["name"]), row], indent=1))
