"""The coordinator's child process. Each test is a program of its own, as a process with torch starts no child."""

import subprocess
import sys
import time

import psutil

PRELUDE = """
import asyncio, operator, os, sys
from functools import partial
from fedcore.core.errors import FedcoreError
from fedcore.federation.torch_process import TORCH_PROCESS

def apart(*call):
    try:
        return asyncio.run(TORCH_PROCESS.do_apart(partial(*call)))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""


def said_by(program):
    return subprocess.check_output([sys.executable, "-c", PRELUDE + program], text=True, timeout=120).splitlines()


def test_one_child_does_the_work_until_it_is_dismissed():
    program = """
first, second = apart(os.getpid), apart(os.getpid)
TORCH_PROCESS.dismiss()
third = apart(os.getpid)
print(first == second, len({os.getpid(), first, third}), os.path.exists(f"/proc/{first}"))
"""
    assert said_by(program) == ["True 3 False"]


def test_errors_come_back_and_a_childs_death_or_chatter_spoils_no_later_work():
    program = """
from fedcore.core.entry_points import entry_point
print(apart(entry_point, "fedcore.models", "absent"))
print(apart(operator.truediv, 1, 0))
print(apart(os._exit, 9))
print(apart(os.write, 1, b"chatter"), apart(operator.add, 2, 3))
"""
    refused, failed, died, later = said_by(program)
    assert refused.startswith('InputError: No installed package offers "absent"')
    assert "ZeroDivisionError" in failed
    assert died.startswith("FedcoreError: The coordinator's process for loading models ended")
    assert later == "7 5"


def test_a_model_is_built_without_torch_in_the_coordinator():
    program = """
from fedcore.analyses.census.workflow import Census
from fedcore.pipeline.conduct import _starting_model
from fedcore.spec.experiment import Spec
spec, census = Spec(dataset="d", model={"name": "small_cnn"}, train={}), Census(classes=["a", "b"], sites={})
model = apart(_starting_model, spec, census, None, None)
print(model.weights["head.3.weight"].shape, "torch" in sys.modules)
"""
    assert said_by(program) == ["(2, 256) False"]


def test_the_child_ends_when_its_coordinator_is_killed():
    program = "print(apart(os.getpid), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 30
    while is_at_work(child):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_at_work(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
