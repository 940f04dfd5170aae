"""Run folders and the dictionary of 0.1.0 open whole, and the commands and calls of its manual work on old and new."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from fedcore import api
from fedcore.runs.folder import read_model
from fedcore.runs.tracers import read_contributions
from tests.commands import fedcore, summary_of
from tests.release.stored import assert_answers, assert_holds, fedcore_in, files_in, recorded, unpack

FINISHED = ["plain", "explained", "secure", "personal", "noised", "undone", "finished", "finished-secure"]
OWN_DATA = [part for site in ("oslo", "riga", "tartu") for part in ("--site", f"{site}=data/{site}/tiles")]
OFFLINE = [command for command in recorded("answers") if "--hub" not in command and "checkpoints/" not in command]


@pytest.fixture(scope="module")
def fresh(stored, nats_server):
    """Today's run of 0.1.0's Experiment, which goes on from the old run's weights and dictionary."""
    experiment = yaml.safe_load((stored / "experiments/explained.yaml").read_text())
    experiment["spec"]["model"]["weights"] = str(stored / "runs/explained/model.safetensors")
    experiment["spec"]["concepts"]["dictionary"] = str(stored / "dictionary.safetensors")
    data = {site: stored / f"data/{site}/tiles" for site in ("oslo", "riga", "tartu")}
    return api.run(experiment, data=data, out=stored / "runs/fresh", quiet=True).folder


@pytest.fixture(params=["old", "new"])
def run(request, stored, tmp_path):
    """A working folder with the names that the manual uses."""
    folder = stored / "runs/explained" if request.param == "old" else request.getfixturevalue("fresh")
    shutil.copytree(folder, tmp_path / "runs/first")
    shutil.copytree(stored / "new", tmp_path / "scans")
    Image.open(stored / "new/apple/0.png").save(tmp_path / "new.jpg")
    return tmp_path / "runs/first"


@pytest.mark.parametrize("command", OFFLINE)
def test_a_command_answers_as_it_did(stored, command):
    assert_answers(fedcore_in(stored, command), command)


@pytest.mark.parametrize("name", FINISHED)
def test_its_report_is_rebuilt_with_every_table_and_picture_and_nothing_else_changes(stored, tmp_path, name):
    folder = shutil.copytree(stored / "runs" / name, tmp_path / name)
    before = files_in(folder)
    shutil.rmtree(folder / "tables")
    (folder / "report.html").unlink()
    fedcore_in(tmp_path, f"report {name}")

    after = files_in(folder)
    rewritten = {file for file in before if file == "report.html" or file.startswith("tensorboard/")}
    assert {file for file in before if before[file] != after.get(file)} <= rewritten
    page = after["report.html"].decode()
    pictures = [file for file in before if file.startswith(("galleries/", "heatmaps/"))]
    assert page.count("<img") == before["report.html"].decode().count("<img")
    assert bool(pictures) == (name in ("explained", "secure", "undone", "finished"))
    assert_holds(api.Run(folder).summary, json.loads(before["summary.json"]))


def test_mlflow_gets_neither_its_pictures_nor_the_fingerprints_in_its_summary(stored, tmp_path):
    folder = shutil.copytree(stored / "runs/explained", tmp_path / "old")
    fedcore("report", folder, "--mlflow", f"sqlite:///{tmp_path}/mlflow.db", cwd=tmp_path)
    assert [file.name for file in (tmp_path / "mlruns").rglob("*") if file.is_file()] == ["experiment.yaml"]


def test_a_sites_own_report_has_the_same_figures_and_pictures(stored):
    def shown(page):
        text = re.sub(r"(?s)<style.*?</style>", "", (stored / page).read_text())
        return re.findall(r'data:image/[^"]+', text), re.findall(r"\d+(?:\.\d+)?%?", re.sub(r"<[^>]*>", " ", text))

    fedcore_in(stored, "site report tartu/site.yaml finished --out today.html")
    assert shown("today.html") == shown("site-report.html") != ([], [])


def test_a_sheet_is_made_from_the_galleries_of_the_old_layout(stored, tmp_path):
    """A sheet needs five concepts in a class, so this copy has all six in one."""
    summary = summary_of(folder := shutil.copytree(stored / "runs/explained", tmp_path / "eyes"))
    summary["concepts"] = [concept | {"class": "apple"} for concept in summary["concepts"]]
    (folder / "summary.json").write_text(json.dumps(summary))
    fedcore_in(tmp_path, "concepts sheet eyes --out sheet.html")
    assert (tmp_path / "sheet.html").read_text().count('src="data:image/jpeg') >= 8


def test_a_new_run_goes_on_from_the_old_dictionary(stored, fresh):
    old, new = summary_of(stored / "runs/explained"), summary_of(fresh)
    assert new["dictionary"]["version"] == old["dictionary"]["version"] + 1
    names = {concept["id"]: concept["name"] for concept in new["concepts"]}
    assert names == {concept["id"]: concept["name"] for concept in old["concepts"]}
    assert names["apple/1"] == "peel"


def test_a_new_summary_has_every_field_that_an_old_one_has(stored, fresh):
    def fields(node, path=""):
        children = node.items() if isinstance(node, dict) else [("[]", one) for one in node] * isinstance(node, list)
        for name, child in children:
            yield f"{path}.{name}"
            yield from fields(child, f"{path}.{name}") if isinstance(child, dict | list) else ()

    moved_to_private = {f".reproduction.data.{site}" for site in ("oslo", "riga", "tartu")}
    assert set(fields(summary_of(stored / "runs/explained"))) - set(fields(summary_of(fresh))) <= moved_to_private


def test_the_commands_of_the_old_manual(run):
    def typed(command):
        return fedcore_in(run.parent.parent, command)

    (predicted,) = typed("predict runs/first new.jpg --json")
    assert (predicted["label"], list(predicted["probabilities"])) == ("apple", ["apple", "leaf", "sky"])
    assert "Concept apple/" in typed("explain runs/first new.jpg")
    explained = typed("explain runs/first new.jpg scans/ --out heatmaps --class sky --json")
    assert [one["explained"] for one in explained] == ["sky"] * 4
    typed("explain runs/first new.jpg --no-concepts --out case.html")
    assert "<img" in (run.parent.parent / "case.html").read_text()
    for flags in ("", "--layers", "--round 3", "--round 3 --layers"):
        traces = typed(f"trace runs/first new.jpg scans/ {flags} --json")
        assert [sorted(one["site"] for one in trace["sites"]) for trace in traces] == [["oslo", "riga", "tartu"]] * 4

    typed('concepts rename runs/first sky/1 "optic disc"')
    assert "optic disc" in (run / "report.html").read_text()
    assert "optic disc" in [one["name"] for one in typed("concepts diff runs/first runs/first --json")]
    assert typed("report runs/first").strip() == "runs/first/report.html"

    typed("export runs/first --out model.pt2")
    pixels = torch.from_numpy(np.array(Image.open(run.parent.parent / "new.jpg"))).permute(2, 0, 1)[None] / 255
    exported = torch.export.load(run.parent.parent / "model.pt2").module()(pixels).softmax(1)
    assert exported[0].tolist() == pytest.approx(list(predicted["probabilities"].values()), abs=1e-4)


def test_the_python_calls_of_the_old_manual(run):
    opened, image = api.Run(run), run.parent.parent / "new.jpg"
    assert (opened.folder, opened.report, opened.summary["state"]) == (run, run / "report.html", "Succeeded")
    assert any("test images" in sentence for sentence in opened.findings)
    (answer,) = opened.explain(image)
    assert (answer.label, answer.heatmap.label, answer.concepts[0].area > 0) == ("apple", "apple", True)
    assert isinstance(answer.heatmap.picture, Image.Image)
    assert answer.trace.sites[0].site == api.trace(run, image)[0].sites[0].site
    assert opened.trace(image, round=3, layers=True)[0].sites[0].layers
    forms = opened.predict([image, Image.open(image), np.asarray(Image.open(image))])
    assert [one.probabilities for one in forms] == [pytest.approx(answer.probabilities, abs=1e-5)] * 3
    with pytest.raises(api.InputError, match="absent"):
        opened.predict("absent.jpg")


def test_a_site_is_taken_out_of_an_old_run_as_it_was_then(stored, nats_server):
    moved = [f"--data={site}=data/{site}/tiles" for site in ("oslo", "riga", "tartu")]
    fedcore("undo", "runs/explained", "--site", "riga", "--out", "runs/second", "--rounds", 2, *moved, cwd=stored)
    now, then = (summary_of(stored / "runs" / name)["undo"] for name in ("second", "undone"))
    for model in ("before", "subtracted"):
        assert now[model]["confusion"] == then[model]["confusion"]


def test_a_run_goes_on_from_an_old_one_and_keeps_its_rounds_and_provenance(stored, nats_server):
    old, spec = (
        api.Run(stored / "runs/explained"),
        yaml.safe_load((stored / "experiments/explained.yaml").read_text())["spec"],
    )
    kept, data = (
        old.summary["train"]["bestRound"],
        {site: stored / f"data/{site}/tiles" for site in old.summary["sites"]},
    )
    more = {name: spec[name] for name in spec.keys() - {"concepts", "evaluation", "analyses"}} | {
        "train": spec["train"] | {"rounds": kept + 1}
    }
    new = api.run(
        {"metadata": {"name": "on"}, "spec": more}, data=data, go_on_from=old.folder, out=stored / "runs/on", quiet=True
    )
    assert [one["val"] for one in new.summary["train"]["rounds"][:-1]] == [
        one["val"] for one in old.summary["train"]["rounds"][:kept]
    ]
    first, second = (read_contributions(run.folder, read_model(run.folder)) for run in (old, new))
    assert (first.weights == second.weights).all()
    assert second.weights + second.by_site.sum(axis=0) == pytest.approx(
        second.layout.vector(read_model(new.folder).weights), abs=1e-4
    )
    assert new.summary["test"]["images"] == old.summary["test"]["images"]
    assert (
        "Filled in"
        in (stored / fedcore("report", "runs/explained", "--dossier", cwd=stored).stdout.strip()).read_text()
    )


def test_the_command_that_made_an_old_run_knows_it_as_finished(stored):
    before = files_in(stored / "runs/secure")
    again = fedcore("run", "experiments/secure.yaml", *OWN_DATA, "--out", "runs/secure", cwd=stored)
    assert "has already finished" in again.stderr
    assert files_in(stored / "runs/secure") == before


def test_a_stopped_run_is_left_whole_for_the_version_that_began_it(tmp_path, nats_server):
    before = files_in(folder := unpack(tmp_path) / "runs/stopped")
    refused = fedcore("run", "experiments/stopped.yaml", *OWN_DATA, "--out", folder, cwd=tmp_path, status=2)
    assert "0.1.0" in refused.stderr
    assert files_in(folder) == before
