"""The Python interface and a plug-in's analysis, from a real notebook."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import nbformat
import numpy as np
import psutil
import pytest
from nbclient import NotebookClient
from PIL import Image

from fedcore import api
from fedcore.data.scanning import scan
from tests.commands import SMALL, fedcore, write_experiment
from tests.manual import blocks
from tests.needs import REPOSITORY
from tests.pictures import write_classes

EXAMPLE = REPOSITORY / "examples/brightness"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The example's package, built by pip, where only the processes that are told of it find it."""

    here = tmp_path_factory.mktemp("plugin")
    source, options = shutil.copytree(EXAMPLE, here / "source"), ["--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", here / "site", source], check=True)
    return str(here / "site")


@pytest.fixture(scope="module")
def notebook(nats_server, installed, tmp_path_factory):
    """The manual's own cells. Gives the folder that they ran in."""
    here = tmp_path_factory.mktemp("notebook")
    write_classes(here / "photos", {"cat": 60, "dog": 60})
    for path in sorted((here / "photos").rglob("*.png"))[::2]:
        Image.open(path).point(lambda value: value // 3).save(path)
    shutil.copy(write_classes(here / "more", {"dog": 1}, seed=5) / "dog/5-0.png", here / "new.jpg")
    write_experiment(here, **SMALL, monitor={}, provenance={}, analyses={"brightness": {"bands": 5}})
    cells = ["import asyncio; asyncio.get_running_loop()", *blocks("docs/reference/python-api.md", "python")]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    environment = os.environ | {"PYTHONPATH": installed, "IPYTHONDIR": str(here / ".ipython")}
    NotebookClient(book, timeout=600, resources={"metadata": {"path": here}}).execute(env=environment)
    return here, "".join(output.get("text", "") for cell in book.cells for output in cell.outputs)


def test_the_manuals_cells_run_in_a_notebook_and_answer_as_the_commands_do(notebook):
    here, printed = notebook
    run = api.Run(here / "runs/first")
    assert run.findings[0] in printed
    (explained,) = run.explain(here / "new.jpg")
    assert (explained.label, explained.concepts, explained.heatmap.picture.size) == ("dog", None, (256, 256))
    assert f"dog {explained.probabilities['dog']:.3f}" in fedcore("predict", run.folder, here / "new.jpg").stdout
    assert explained.trace == run.trace(here / "new.jpg")[0]
    image = Image.open(here / "new.jpg")
    for found in run.predict([image, np.asarray(image), here / "more"]):
        assert found.probabilities == pytest.approx(explained.probabilities, abs=1e-5)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_caller_who_has_gradients_off_gets_the_same_explanation(notebook, mode):
    import torch

    run, photo = api.Run(notebook[0] / "runs/first"), notebook[0] / "new.jpg"
    with getattr(torch, mode)():
        (explained,), traces = run.explain(photo), run.trace(photo, round=run.summary["provenance"]["rounds"][-1])
        assert not torch.is_grad_enabled()
    assert explained.heatmap.picture.tobytes() == run.explain(photo)[0].heatmap.picture.tobytes()
    assert traces == run.trace(photo, round=run.summary["provenance"]["rounds"][-1])


def test_the_example_analysis_equals_a_plain_loop_and_reaches_the_report(notebook):
    run, photos = api.Run(notebook[0] / "runs/first"), notebook[0] / "photos"
    bands = {}
    for example in (one for one in scan(photos).examples if one.split == "test"):
        band = int(np.asarray(Image.open(photos / example.file)).mean() * 5 / 256)
        bands.setdefault(band, []).append(run.predict(photos / example.file)[0].label == example.label)
    expected = [[f"{20 * n}% to {20 * n + 20}%", len(right), np.mean(right)] for n, right in sorted(bands.items())]
    assert run.summary["analyses"]["brightness"]["rows"] == expected
    assert len(expected) > 1
    assert "Accuracy by brightness" in run.report.read_text()
    assert len((EXAMPLE / "brightness.py").read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("analyses", "message"),
    [
        ({"brightnes": {}}, 'Did you mean "brightness"?'),
        ({"brightness": {"bands": 1}}, 'spec.analyses.brightness.bands must be greater than or equal to 2, not "1"'),
    ],
)
def test_a_wrong_analysis_is_refused_before_any_work(nats_server, installed, tmp_path, analyses, message):
    write_classes(tmp_path / "a", {"cat": 5, "dog": 5})
    arguments = write_experiment(tmp_path, **SMALL, analyses=analyses), "--site", "a=a", "--out", "run"
    assert (
        message in fedcore("run", *arguments, status=2, cwd=tmp_path, env=os.environ | {"PYTHONPATH": installed}).stderr
    )


def test_an_interruption_inside_a_running_loop_leaves_no_process_and_the_call_resumes(nats_server, tmp_path):

    data = {"a": write_classes(tmp_path / "a", {"cat": 30, "dog": 30})}
    experiment, before = {"metadata": {"name": "a"}, "spec": {"dataset": "a", **SMALL}}, psutil.Process().children()

    async def cell():
        return api.run(experiment, data=data, out=tmp_path / "run", limit=40, quiet=True)

    def interrupt():
        while not any(path.stat().st_size for path in tmp_path.glob("run/private/logs/coordinator.log")):
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        asyncio.new_event_loop().run_until_complete(cell())  # as a kernel's, it has no handler of its own
    assert (psutil.Process().children(), (tmp_path / "run/summary.json").exists()) == (before, False)
    summary = asyncio.run(cell()).summary
    assert sum(summary["sites"]["a"].values()) == 40
    assert summary["warnings"][0] == "This is a trial, on at most 40 examples of each dataset."


def test_bad_input_is_an_input_error(tmp_path):
    with pytest.raises(api.InputError, match=r'rounds must be greater than or equal to 1, not "0"'):
        api.run({"metadata": {"name": "a"}, "spec": {"dataset": "a", "train": {"rounds": 0}}}, data="a", out=tmp_path)
    with pytest.raises(api.InputError, match="is not a run folder"):
        api.Run(tmp_path)
