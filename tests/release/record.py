"""Makes the stored data with fedcore 0.1.0, and records what that version answers about it. `record.sh` runs it."""

import asyncio
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import interface
import numpy as np
import yaml
from PIL import Image

FEDCORE = [sys.executable, "-m", "fedcore"]
SITES = ["oslo", "riga", "tartu"]
OWN_DATA = " ".join(f"--site {site}=data/{site}/tiles" for site in SITES)
AS_SUBMITTER = "--hub analysts.json"

RED, GREEN, BLUE, WHITE = (230, 20, 20), (20, 230, 20), (20, 20, 230), (230, 230, 230)
PALETTES = {"apple": [RED, RED, WHITE], "leaf": [GREEN, GREEN, WHITE], "sky": [BLUE, BLUE, WHITE]}

TRAIN = {"rounds": 3, "localEpochs": 1, "learningRate": 0.03}
LONG = TRAIN | {"rounds": 40}
MONITOR = {"probeImages": 3, "deletionSteps": 2}
CONCEPTS = {
    "segmenter": "plugin:quarters",
    "models": {"embedder": "plugin:mean-colour"},
    "named": 0,
    "perClass": 2,
    "imagesPerClass": 12,
}
EXPLAINED = {"train": TRAIN, "monitor": MONITOR, "concepts": CONCEPTS, "provenance": {}, "analyses": {"hits": {}}}
SECURE, NOISE = {"secureAggregation": True}, {"noiseMultiplier": 1.1}
ON_A_HUB = {"participation": {"sites": 3}}
EXPERIMENTS = {
    "plain": {"train": TRAIN},
    "explained": EXPLAINED,
    "secure": EXPLAINED | {"privacy": SECURE},
    "personal": {"train": TRAIN | {"personalize": "batchnorm"}, "evaluation": {"baselines": ["centralised", "alone"]}},
    "noised": {"train": TRAIN, "privacy": NOISE, "evaluation": {"heldOutSites": ["riga"]}},
    "stopped": {"train": LONG},
    "finished": ON_A_HUB | EXPLAINED,
    "finished-secure": ON_A_HUB | {"train": TRAIN, "provenance": {}, "privacy": SECURE | NOISE},
    "unfinished-secure": ON_A_HUB | {"train": LONG, "provenance": {}, "privacy": SECURE},
    "unfinished": ON_A_HUB | {"train": LONG, "monitor": MONITOR, "provenance": {}},
}

answers = {}


def fedcore(command):
    print("fedcore", command, flush=True)
    return subprocess.run([*FEDCORE, *shlex.split(command)], check=True, stdout=subprocess.PIPE, text=True).stdout


def record(command):
    printed = fedcore(command)
    answers[command] = json.loads(printed) if "--json" in command else printed


@contextmanager
def running(command, stop=signal.SIGTERM):
    process = subprocess.Popen([*FEDCORE, *shlex.split(command)], stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.send_signal(stop)
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_updates(state, experiment, count):
    def sent():
        lines = (state / "audit.jsonl").read_text().split("\n")[:-1] if (state / "audit.jsonl").exists() else []
        return sum((line["experiment"], line["kind"]) == (experiment, "train") for line in map(json.loads, lines))

    wait_until(lambda: sent() >= count)


def draw(folder, count, seed):
    """Images of four coloured tiles. A class has its own colour, and shares white with the others."""
    random = np.random.default_rng(seed)
    for name, palette in PALETTES.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            tiles = random.permutation([palette[0], *random.choice(palette, 3)]) + random.normal(0, 10, (4, 3))
            pixels = tiles.reshape(2, 2, 3).repeat(16, axis=0).repeat(16, axis=1).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def write_inputs():
    for seed, site in enumerate(SITES):
        draw(Path("data", site, "tiles"), 30, seed)
    draw(Path("new"), 1, len(SITES))
    Path("experiments").mkdir()
    for name, spec in EXPERIMENTS.items():
        spec = {"dataset": "tiles", "model": {"name": "plugin:tiny", "imageSize": 32}} | spec
        Path(f"experiments/{name}.yaml").write_text(yaml.safe_dump({"metadata": {"name": name}, "spec": spec}))


def make_run_folders():
    fedcore("run experiments/plain.yaml --data data/oslo/tiles --sites 3 --out runs/plain")
    for name in ("explained", "secure", "personal", "noised"):
        fedcore(f"run experiments/{name}.yaml {OWN_DATA} --out runs/{name}")
    fedcore("undo runs/explained --site riga --out runs/undone --rounds 2")
    fedcore("concepts rename runs/explained apple/1 peel")
    shutil.copy("runs/explained/dictionary.safetensors", "dictionary.safetensors")
    with running(f"run experiments/stopped.yaml {OWN_DATA} --out runs/stopped", stop=signal.SIGINT):
        wait_for_updates(Path("runs/stopped/sites/tartu"), "stopped", 5)


def submit(name):
    fedcore(f"submit experiments/{name}.yaml {AS_SUBMITTER}")
    wait_until(lambda: f" {name}: Waiting" in fedcore("site approve tartu/site.yaml"))


def make_hub_and_site():
    """oslo and riga are the hub's own sites. tartu is registered, and runs with the site.yaml that it was issued."""
    with running("hub run hub --site oslo=data/oslo/tiles --site riga=data/riga/tiles --coordinators 1 --port 4222"):
        wait_until(lambda: subprocess.run([*FEDCORE, "status", "--hub", "hub"], capture_output=True).returncode == 0)
        fedcore("site add tartu --hub hub --out tartu")
        fedcore("site add gone --hub hub --out gone")
        fedcore("site revoke gone --hub hub")
        fedcore("submitter add analysts --hub hub")
        file = Path("tartu/site.yaml")
        file.write_text(file.read_text().replace("example: /path/to/class-folders", "tiles: ../data/tartu/tiles"))
        with running("site run tartu/site.yaml"):
            for name in ("finished", "finished-secure"):
                submit(name)
                fedcore(f"site approve tartu/site.yaml {name} --yes")
                fedcore(f"watch {name} {AS_SUBMITTER}")
            fedcore("site release tartu/site.yaml finished --name leaf/1=blade --picture 1 --yes")
            for name in ("finished", "finished-secure"):
                fedcore(f"pull {name} --out runs/{name} {AS_SUBMITTER}")
            record(f"trace runs/finished-secure new --json {AS_SUBMITTER}")
        for name in ("unfinished-secure", "unfinished"):
            with running("site run tartu/site.yaml"):
                submit(name)
                approval = subprocess.Popen([*FEDCORE, "site", "approve", "tartu/site.yaml", name, "--yes"])
                wait_for_updates(Path("tartu/state"), name, 5)
            assert approval.wait() == 0
            if name == "unfinished-secure":
                fedcore(f"suspend {name} {AS_SUBMITTER}")
        wait_until(lambda: json.loads(fedcore("status unfinished --json --hub hub"))["state"] == "Waiting")
        for command in ("status", "site list", "submitter list"):
            record(f"{command} --json --hub hub")
        for name in ("unfinished", "unfinished-secure"):
            record_checkpoint(name)


def record_checkpoint(name):
    """0.1.0 has no command that gives an unfinished run's model, so its own functions write that to a folder."""
    from fedcore.bus.link import connect
    from fedcore.hub.address import login_for
    from fedcore.hub.control import Control
    from fedcore.local.reporting import so_far
    from fedcore.report.folder import write_run_folder

    async def fetch():
        async with connect(login_for("hub")) as link:
            return (await so_far(Control(link), name))[1]

    write_run_folder(results := asyncio.run(fetch()), Path("checkpoints", name))
    assert 0 < len(results.training.history.rounds) < LONG["rounds"]
    record(f"predict checkpoints/{name} new --json")


def record_answers():
    for name in ("plain", "explained", "secure", "personal", "noised", "undone", "finished", "finished-secure"):
        record(f"predict runs/{name} new --json")
    record("predict runs/personal new --site riga --json")
    for name in ("explained", "secure", "undone", "finished"):
        record(f"trace runs/{name} new --json")
        record(f"explain runs/{name} new --json --out heatmaps")
    record("trace runs/explained new --layers --json")
    record("trace runs/explained new --round 3 --json")
    record("concepts diff dictionary.safetensors runs/secure --json")
    for site in ("tartu/site.yaml", "runs/noised/sites/oslo", "hub/sites/oslo.json"):
        record(f"site audit {site}")
    record("site audit tartu/site.yaml --all --experiment finished-secure --json")
    record("site approve tartu/site.yaml")
    fedcore("site report tartu/site.yaml finished --out site-report.html")
    for folder in sorted(Path("tartu/state/results.d").iterdir()):
        record(f"explain {folder} new --json --out heatmaps")
    shutil.rmtree("heatmaps")


if __name__ == "__main__":
    assert version("fedcore-xai") == "0.1.0", "Run this with the release's Python."
    write_inputs()
    make_run_folders()
    make_hub_and_site()
    record_answers()
    Path("answers.json").write_text(json.dumps(answers))
    Path("interface.json").write_text(json.dumps({kind: sorted(set(of())) for kind, of in interface.KINDS.items()}))
