"""`make golden`: shows that the working tree computes, bit for bit, what an earlier commit does.

Floating-point results differ between processors, so no digests are committed. Both sides run on this machine.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from fedcore.local.nats_server import find_server
from tests.commands import fedcore, summary_of, write_experiment
from tests.golden.experiments import EXPERIMENTS, site_options, spec_of, write_inputs
from tests.needs import REPOSITORY

COMPARED = {".safetensors", ".csv", ".jpg", ".png"}
# A run's id is random, and these hold it, or a digest over it.
RUN_ID_FIELDS = {"summary.json/sha256", "summary.json/provenance/keptAt/run"}


def source_of(commit, folder):
    """A folder for PYTHONPATH, with the commit's packages or, for None, the working tree's."""
    tree = folder / "tree" if commit else REPOSITORY
    if commit and not tree.exists():
        tree.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", commit, "fedcore", "services"], cwd=REPOSITORY)
        subprocess.run(["tar", "-xC", tree], input=archive, check=True)
    # The links are made anew each time, as another checkout may have used this folder.
    shutil.rmtree(packages := folder / "packages", ignore_errors=True)
    packages.mkdir(parents=True)
    (packages / "fedcore").symlink_to(tree / "fedcore")
    (packages / "fedcore_services").symlink_to(tree / "services")
    where = [sys.executable, "-P", "-c", "import fedcore; print(fedcore.__file__)"]
    loaded = subprocess.check_output(where, env=os.environ | {"PYTHONPATH": str(packages)}, text=True).strip()
    assert Path(loaded).samefile(tree / "fedcore/__init__.py"), f"The runs would load {loaded}."
    return packages


def run(name, packages, folder):
    """Runs a golden Experiment with these packages. A finished run is reused, and an unfinished one is resumed."""
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"PYTHONPATH": str(packages), "FEDCORE_CACHE": str(folder / "cache")}
        environment |= {"FEDCORE_MODELS": str(folder.parents[1] / "models")} if name == "text" else {}
        experiment = write_experiment(folder, **spec_of(name))
        fedcore("run", experiment, *site_options(name), "--out=run", cwd=folder, env=environment)
        (folder / "done").touch()
    return folder / "run"


def differences(earlier, later):
    yield from differing_fields(summary_of(earlier), summary_of(later), "summary.json")
    before, after = (files_of(run) for run in (earlier, later))
    yield from (str(path) for path in sorted(before.keys() | after.keys()) if before.get(path) != after.get(path))


def files_of(run):
    paths = (path.relative_to(run) for path in run.rglob("*") if path.suffix in COMPARED)
    return {path: (run / path).read_bytes() for path in paths if ".work" not in path.parts}


def differing_fields(before, after, place):
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            yield from differing_fields(before.get(key), after.get(key), f"{place}/{key}")
    elif before != after and place not in RUN_ID_FIELDS:
        yield f"{place}: {before!r:.80} became {after!r:.80}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; by default, all")
    parser.add_argument("--base", default="HEAD", help="the commit to compare with")
    parser.add_argument("--out", type=Path, default=Path("build/golden"))
    options = parser.parse_args()
    os.environ["FEDCORE_NATS_SERVER"] = str(find_server(print))
    out, commit = options.out.absolute(), subprocess.check_output(["git", "rev-parse", options.base], text=True)[:12]
    if not (out / "models").exists():
        write_inputs(out)
    base, working, failed = source_of(commit, out / commit), source_of(None, out / "working"), 0
    for name in options.names or EXPERIMENTS:
        shutil.rmtree(out / "working" / name, ignore_errors=True)
        found = list(differences(run(name, base, out / commit / name), run(name, working, out / "working" / name)))
        print(f"{name}:", "".join(f"\n  {line}" for line in found[:20]) or "identical", flush=True)
        failed += bool(found)
    sys.exit(failed > 0)


main()
