"""A newcomer types the tutorials' commands. `tests/end_to_end/test_demo.py` runs the demo with which they begin."""

import os
import pty
import re
import shutil
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from fedcore.core.files import cache_folder
from fedcore.demo.scenes import write_scenes
from fedcore.site.approval import Approvals
from tests.commands import summary_of, wait_until
from tests.console.served import Console
from tests.manual import blocks, typed
from tests.pictures import write_classes


@pytest.fixture
def follow(nats_server, tmp_path):
    """Types a tutorial's lines, and gives what each printed. A line that ends in & runs until the test ends."""
    write_scenes(cache_folder() / "demo")

    def end(process):
        programs = [process, *process.children(recursive=True)]
        process.terminate()
        assert not psutil.wait_procs(programs, timeout=30)[1]

    def start(line):
        process = typed(f"exec {line.removesuffix('&')}", tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        stack.callback(end, process)
        if "hub run" in line:
            assert any("The hub is up" in said for said in process.stderr)
        return Console(process.stdout.readline().strip(), process) if "console" in line else None

    def give(line):
        if site := re.search(r"site approve (\S+)/site.yaml", line):
            wait_until(Approvals(tmp_path / site[1] / "state").proposals)
        keyboard, terminal = pty.openpty()
        os.write(keyboard, b"y\n")
        process = typed(line, tmp_path, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed, errors = process.communicate()
        for descriptor in (keyboard, terminal):
            os.close(descriptor)
        assert process.returncode == 0, (line, errors)
        return printed

    def follow(name):
        page = f"docs/tutorials/{name}.md"
        for experiment in blocks(page, "yaml"):
            (tmp_path / "scenes.yaml").write_text(experiment)
        lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
        typing = (line for line in lines if not line.startswith(("make demo", "source ")))
        return {line: start(line) if line.endswith("&") else give(line) for line in typing}

    with ExitStack() as stack:
        yield follow


def said_by(printed, words):
    (found,) = (text for line, text in printed.items() if words in line)
    return found


def test_a_first_run_and_its_report(follow, tmp_path):
    write_classes(tmp_path / "photos", {"cat": 30, "dog": 30}, size=28)
    shutil.copy(write_classes(tmp_path / "other", {"cat": 1}, seed=1) / "cat/1-0.png", tmp_path / "new.jpg")
    printed = follow("first-federated-model")
    assert "Nothing was run" in said_by(printed, "--dry-run")
    assert (
        summary_of(tmp_path / "runs/first")["findings"][0]["text"][:20]
        in (tmp_path / "runs/first/report.html").read_text()
    )
    assert re.match(r"new.jpg: cat .*Heatmap for cat.*site-\d", said_by(printed, "explain"), re.DOTALL)


def test_two_hospitals_on_a_hub(follow, tmp_path):
    printed, summary = follow("two-hospitals-on-a-hub"), summary_of(tmp_path / "runs/scenes")
    assert (list(summary["sites"]), summary["privacy"]["secureAggregation"]) == (["oslo", "tartu"], True)
    assert re.search(r"scenes +train +masked +3 ", said_by(printed, "site audit"))
    hers = said_by(printed, "fedcore console")
    assert "oslo counted in 3 rounds" in hers.ask(re.search(r"/runs/\w+", hers.ask().text)[0]).text
    assert "Finished here" in said_by(printed, "site console").ask().text


def test_finding_and_repairing_a_shortcut(follow, tmp_path):
    printed = follow("find-and-repair-a-shortcut")
    first, *_ = summary_of(tmp_path / "runs/stamped")["shortcuts"]
    assert (first["id"], first["class"], first["site"]) == ("s1", "cat", "site-3")
    (repaired,) = summary_of(tmp_path / "runs/repaired")["repair"]["shortcuts"]
    assert repaired["flipsAfter"] <= repaired["flipsBefore"] / 4
    assert "Paired, on the" in said_by(printed, "compare")
    assert "00.png: cat " in said_by(printed, "predict runs/stamped")
    assert "00.png: cat " not in said_by(printed, "predict runs/repaired")
