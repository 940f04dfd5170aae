"""The demo, from an installed wheel, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.runs import answers
from fedcore.demo.scenes import STAMP_COLOUR, scene
from tests.commands import fedcore, summary_of
from tests.needs import REPOSITORY


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel alone. It borrows the dependencies from this one, which saves gigabytes."""
    here = tmp_path_factory.mktemp("install")
    source = here / "source"
    for package in ("fedcore", "services"):
        shutil.copytree(REPOSITORY / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", here / "dist", source], check=True, capture_output=True
    )
    shutil.rmtree(source)
    venv.create(here / "env")
    pip = [sys.executable, "-m", "pip", "--python", here / "env/bin/python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, *here.glob("dist/*.whl")], check=True, capture_output=True)
    packages = next(here.glob("env/lib/*/site-packages"))
    assert {path.name for path in packages.iterdir() if path.suffix != ".dist-info"} == {"fedcore", "fedcore_services"}
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return here / "env/bin"


def shows_the_stamp(picture, share=0.2):
    return (np.abs(np.asarray(Image.open(picture), int) - STAMP_COLOUR).max(axis=2) < 40).mean() > share


def stamped_taken_for_cat(run):
    """The stamp is drawn anew, as a repair might have learnt only to ignore a pasted one."""
    random = np.random.default_rng(1)
    return (
        answers(run, (np.asarray(scene(one, True, random)) for one in ["coffee", "astronaut"] * 20)) == "cat"
    ).mean()


def test_the_demo_finds_the_stamp_proves_it_names_its_site_and_repairs_the_model(nats_server, installed, tmp_path):
    done = fedcore("demo", "--out", "run", command=[installed / "fedcore"], cwd=tmp_path)
    run = tmp_path / "run"
    concepts = summary_of(run)["concepts"]
    stamps = [c for c in concepts if all(shows_the_stamp(run / picture["file"]) for picture in c["gallery"])]
    stamp = max(stamps, key=lambda concept: concept["effect"])
    assert stamp["class"] == "cat"
    assert stamp["effect"] > 1
    assert stamp["area"] < 0.1
    assert [site for site, images in stamp["support"].items() if images] == ["site-3"]
    (shortcut,) = summary_of(run)["shortcuts"]
    assert [shortcut[key] for key in ("id", "kind", "class", "site")] == ["s1", "region", "cat", "site-3"]
    assert (shortcut["concept"], shortcut["flips"] > 0.5) == (stamp["id"], True)
    before, after = (run / picture["file"] for picture in shortcut["pictures"][:2])
    assert (shows_the_stamp(before, 0.02), shows_the_stamp(after, 0.02)) == (False, True)
    assert [one["kind"] for one in summary_of(run)["findings"] if one["toCheck"]][:1] == ["shortcut"]
    assert summary_of(run)["monitor"]["probes"]
    assert [one["outcome"] for one in summary_of(tmp_path / "run-repaired")["repair"]["shortcuts"]] == ["repaired"]
    assert "The repair has worked" in done.stdout
    assert stamped_taken_for_cat(tmp_path / "run-repaired") < 0.15 < 0.35 < stamped_taken_for_cat(run)
    assert "synthetic" in done.stderr
    assert "synthetic" in (run / "report.html").read_text()


@pytest.mark.parametrize("program", ["fedcore-coordinator", "fedcore-worker"])
def test_the_programs_are_installed_and_explain_a_missing_settings_file(installed, tmp_path, program):
    assert (
        "Cannot read absent.json"
        in fedcore("absent.json", command=[installed / program], cwd=tmp_path, status=2).stderr
    )
