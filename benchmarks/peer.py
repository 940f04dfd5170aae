"""Runs a program of benchmarks/flower in an environment of its own, with no route out and no telemetry.

The program reads given.json in the folder that PEER names, and writes found.json there.
"""

import json
import os
import subprocess
import sys
import sysconfig
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fedcore.core.files import write_whole

FLOWER, APPS, FOLDER = "flwr[simulation]==1.42.0", Path(__file__).with_name("flower"), Path("build/flower").absolute()
APART = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


class Ran(NamedTuple):
    found: Any
    seconds: float


def flower(given: Any, *command: object) -> Ran:
    environment = _environment()
    write_whole(FOLDER / "given.json", json.dumps(given))
    (found := FOLDER / "found.json").unlink(missing_ok=True)
    began, with_loopback = time.monotonic(), ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    subprocess.run([*APART, *with_loopback, *map(str, command)], env=environment, check=True, stdout=sys.stderr)
    return Ran(json.loads(found.read_text()), time.monotonic() - began)


@cache
def _environment() -> dict[str, str]:
    """The variables for Flower's virtual environment, which is made on first use.

    It borrows our packages, so that both sides compute with the same torch, and Flower can be recorded.
    """
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | QUIET
    environment |= {"FLWR_HOME": str(FOLDER / "home"), "PEER": str(FOLDER)}
    environment["PATH"] = f"{FOLDER}/venv/bin:{environment['PATH']}:/usr/sbin"
    if not (ours := Path(sysconfig.get_path("purelib", vars={"base": FOLDER / "venv"}), "ours.pth")).exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDER / "venv"], check=True)
        subprocess.run(["python", "-m", "pip", "install", "--quiet", FLOWER], env=environment, check=True)
        ours.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return environment
