"""The time that `--dry-run` forecasts, against the time that the same command then takes with an empty cache."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import real_data
from benchmarks.release import OURS, seconds_of
from benchmarks.rows import Row

FOLDER, DIGITS = Path("build/dry-run").absolute(), Path("examples/digits.yaml").absolute()
UNITS = {"s": 1, "min": 60, "h": 3600}


def measure() -> Iterator[Row]:
    yield forecast_and_run("dry-run/digits", FOLDER / "digits", DIGITS, "--data", real_data("mnist"), "--sites", 4)
    for name in ("pneumoniamnist", "imagenet-nette5"):
        data, folder = real_data(name), FOLDER / name
        seconds_of(OURS, "init", data, folder=folder / "init")
        yield forecast_and_run(f"dry-run/{name}", folder, folder / "init/experiment.yaml", "--data", data, "--sites", 3)


def forecast_and_run(name: str, folder: Path, *arguments: object) -> Row:
    """Gives `fedcore run` the arguments with `--dry-run` and then without. The run is left in `folder`/real/run."""
    seconds_of(OURS, "run", *arguments, "--dry-run", folder=folder / "dry")
    [(number, unit)] = re.findall(r"^In all +([\d.]+) (\w+)$", (folder / "dry/log").read_text(), re.MULTILINE)
    taken = seconds_of(OURS, "run", *arguments, "--out", "run", folder=folder / "real")
    return {"name": name, "forecast": float(number) * UNITS[unit], "taken": taken, "unit": "s"}
