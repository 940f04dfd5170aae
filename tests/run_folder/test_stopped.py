"""A run that is killed during its explanations has its model, and resumes though its small files were damaged."""

import os
import shutil
from pathlib import Path

import pytest

from fedcore import api
from fedcore.local.workspace import Workspace
from tests.commands import fedcore, summary_of


def test_it_has_the_model_and_the_test_figures_that_it_will_end_with(made, photo, tmp_path):
    stopped = shutil.copytree(made.stopped, tmp_path / "stopped")
    so_far, finished = api.Run(stopped), api.Run(made.finished)
    assert not (stopped / "summary.json").exists()
    assert (so_far.summary["state"], so_far.summary["concepts"]) == ("Running", [])
    assert [so_far.summary[part] for part in ("test", "personalised", "train")] == [
        finished.summary[part] for part in ("test", "personalised", "train")
    ]
    assert (stopped / "model.safetensors").read_bytes() == (made.finished / "model.safetensors").read_bytes()
    assert so_far.predict(photo, site="a") == finished.predict(photo, site="a")
    with pytest.warns(match="Leaving out the concepts. The run .* has not finished"):
        assert so_far.explain(photo)[0].heatmap
    with pytest.raises(api.InputError, match="has not finished"):
        so_far.trace(photo)

    (stopped / "report.html").unlink()
    fedcore("report", stopped)
    page = (stopped / "report.html").read_text()
    assert "This run has not finished" in page
    assert f"gets {finished.summary['test']['accuracy']:.1%} of" in page
    fedcore("export", stopped, "--out", tmp_path / "model.pt2")


def test_resuming_rebuilt_the_damaged_files(made):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for file in ("run.json", "private/sources.json"):
        assert (made.finished / file).read_bytes() == (made.stopped / file).read_bytes()
    events = EventAccumulator(str(made.finished / "tensorboard")).Reload()
    assert events.Scalars("test/accuracy")[0].value == pytest.approx(summary_of(made.finished)["test"]["accuracy"])
    assert not [*made.finished.glob("summary-so-far.json"), *made.finished.glob("private/.work*")]


def test_with_both_copies_of_its_identity_lost_the_advice_is_another_folder(made, tmp_path):
    stopped = shutil.copytree(made.stopped, tmp_path / "stopped")
    for file in ("run.json", "private/run.json"):
        (stopped / file).write_bytes(b"")
    assert (
        "run.json is damaged, or from a newer fedcore. Give another --out"
        in fedcore(*made.command, stopped, status=2).stderr
    )


def test_every_file_is_synced_before_the_summary_appears_and_that_before_the_store_goes(
    made, tmp_path, monkeypatch, nats_server
):
    """Files are identified by inode, since each is synced before it is renamed into place.

    The first run leaves the broker's store behind, so the second can restore the emptied files from it.
    """
    run, synced, unsynced_at = tmp_path / "run", set(), {}
    real_sync, real_replace, real_tidy = os.fsync, Path.replace, Workspace.tidy

    def unsynced():
        paths = (path for path in run.rglob("*") if ".work" not in path.parts)
        return [
            path for path in paths if (path.stat().st_ino, path.stat().st_mtime_ns) not in synced and path.is_file()
        ]

    def fsync(descriptor):
        synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_mtime_ns))
        real_sync(descriptor)

    def replace(draft, path):
        if path.name == "summary.json":
            unsynced_at["summary"] = unsynced()
        return real_replace(draft, path)

    def tidy(workspace):
        folders = [path for path in (run, *run.rglob("*")) if path.is_dir() and ".work" not in path.parts]
        unsynced_at["tidy"] = unsynced() + [f for f in folders if (f.stat().st_ino, f.stat().st_mtime_ns) not in synced]

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(Workspace, "tidy", tidy)
    spec = {"dataset": "data", "model": {"name": "small_cnn"}, "train": {"rounds": 1}}
    arguments = {"experiment": {"metadata": {"name": "a"}, "spec": spec}, "data": {"a": made.here / "ward-a"}}
    first = api.run(**arguments, out=run, quiet=True)
    assert unsynced_at == {"summary": [], "tidy": []}

    monkeypatch.setattr(Workspace, "tidy", real_tidy)
    for file in ("summary.json", "model.safetensors", "final.safetensors"):
        (run / file).write_bytes(b"")
    assert api.run(**arguments, out=run, quiet=True).summary == first.summary
    assert not (run / "private/.work").exists()
