"""The `fedcore` command, run as a user runs it."""

import json
import subprocess
import sys
import time

import psutil
import yaml
from typer.testing import CliRunner

from fedcore.cli.main import app

COMMAND = [sys.executable, "-m", "fedcore"]
SMALL = {"model": {"name": "small_cnn"}, "train": {"rounds": 3, "localEpochs": 3}}


def fedcore(*arguments, status=0, command=COMMAND, **options):
    """Runs the command in a process of its own, and checks its exit status and that it printed no traceback."""
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=3000, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def printed(*arguments):
    """The output of a command that runs in this process, which is quicker."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def started(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def kill_in_a_round(running, run, replies):
    """Kills the command and all its programs, once the sites have trained so many times."""
    wait_until(lambda: sum(line["task"] == "Train" for line in log_of(run, "worker", "replied")) >= replies)
    for process in [running, *running.children(recursive=True)]:
        process.kill()
    running.communicate()


def write_experiment(folder, **spec):
    path = folder / "experiment.yaml"
    path.write_text(yaml.safe_dump({"metadata": {"name": "test"}, "spec": {"dataset": "data", **spec}}))
    return path


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def log_of(run, program, event):
    """The records of one event in a program's JSON logs. `run` is a run's folder or a hub's."""
    logs = [path for place in (run, run / "private") for path in place.glob(f"logs/{program}*.log")]
    lines = [line for path in logs for line in path.read_text().splitlines()]
    records = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]
    return [record for record in records if record["event"] == event]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        time.sleep(0.01)
