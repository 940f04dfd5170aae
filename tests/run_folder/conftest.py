"""One run for all the tests here. It is killed during its explanations, damaged, and finished by the same command."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.commands import fedcore, log_of, started, wait_until, write_experiment
from tests.pictures import write_classes

PATIENT = "Doe-Jane"  # in the name of every file


class Made(NamedTuple):
    here: Path
    command: list  # without the folder that follows --out
    finished: Path
    stopped: Path  # a copy, as the kill left it


@pytest.fixture(scope="package")
def made(nats_server, tmp_path_factory):
    here = tmp_path_factory.mktemp("run-folder")
    for seed, site in enumerate("ab"):
        for file in list(write_classes(here / f"ward-{site}", {"cat": 24, "dog": 24}, seed=seed).rglob("*.png")):
            file.rename(file.with_name(f"{PATIENT}-{file.name}"))
    (here / f"ward-b/cat/{PATIENT}-broken.png").write_bytes(b"cut short")
    experiment = write_experiment(
        here,
        model={"name": "small_cnn"},
        train={"rounds": 2, "localEpochs": 3, "personalize": "head"},
        monitor={"probeImages": 4},
        concepts={"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28, "named": 0},
        provenance={"sampleSize": 1, "keepRounds": 1},
    )
    command, run = ["run", experiment, *(f"--site={site}={here}/ward-{site}" for site in "ab"), "--out"], here / "run"
    with started(*command, run) as launcher:
        try:
            wait_until(
                lambda: any(commit["step"] == "tested" for commit in log_of(run, "coordinator", "committed")), 600
            )
            children = launcher.children(recursive=True)
            for worker in (child for child in children if "fedcore_services.worker.main" in child.cmdline()):
                worker.suspend()  # or the run might end first
            wait_until((run / "summary-so-far.json").exists)
        finally:
            launcher.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    stopped = shutil.copytree(run, here / "stopped")

    manifests = list(run.glob("private/.work/sites/*/*/manifest.json"))
    assert len(manifests) == 2
    for path in (run / "run.json", manifests[0]):  # as a power cut leaves a file that was not synced
        path.write_bytes(b"")
    (run / "private/sources.json").write_bytes(b"\xff\0\0")
    with next(run.glob("tensorboard/*")).open("ab") as events:
        events.write(b"\x40\0\0\0\0\0\0\0half a record")
    assert "Resuming" in fedcore(*command, run).stderr
    return Made(here, command, run, stopped)


@pytest.fixture
def run(made, tmp_path):
    """A copy of the finished folder."""
    return shutil.copytree(made.finished, tmp_path / "run")


@pytest.fixture
def photo(made):
    return made.here / f"ward-a/cat/{PATIENT}-0-0.png"
