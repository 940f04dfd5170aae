"""Tracing and undoing, as a user does them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fedcore import api
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.runs.folder import write_summary
from tests.commands import fedcore, summary_of, write_experiment
from tests.pictures import write_classes
from tests.sites import model_of
from tests.transformers_at_hand import saved

ODD = "<b>fox & co</b>"


@pytest.fixture(scope="module")
def run(nats_server, tmp_path_factory):
    """One site alone has foxes."""
    here = tmp_path_factory.mktemp("traced")
    holdings = {"oslo": {"cat": 20, "dog": 20}, "tartu": {"cat": 20, "dog": 20}, ODD: {"cat": 20, "dog": 20, "fox": 40}}
    sites = [
        f"--site={name}={write_classes(here / str(n), own, seed=n)}" for n, (name, own) in enumerate(holdings.items())
    ]
    spec = {"model": {"name": "small_cnn"}, "train": {"rounds": 5, "localEpochs": 3}, "provenance": {"keepRounds": 2}}
    fedcore("run", write_experiment(here, **spec), *sites, "--out", here / "first")
    return shutil.move(here / "first", here / "moved")


def test_trace_and_explain_name_the_only_site_that_has_the_class(run, tmp_path):
    fox = write_classes(tmp_path, {"fox": 1}, seed=9) / "fox/9-0.png"
    (row,) = json.loads(fedcore("trace", run, fox, "--json").stdout)
    assert (row["input"], row["label"], row["sites"][0]["site"], row["conclusive"]) == (str(fox), "fox", ODD, True)
    assert sum(one["score"] for one in row["sites"]) == pytest.approx(row["change"], rel=0.02)
    assert f"  {ODD}  " in fedcore("explain", run, fox, cwd=tmp_path).stdout.splitlines()[2]

    traces = api.trace(run, [fox, Image.open(fox), np.asarray(Image.open(fox))])
    assert [trace.sites[0].score for trace in traces] == pytest.approx([row["sites"][0]["score"]] * 3)
    (in_the_last,) = api.trace(run, fox, round=5, layers=True)
    assert in_the_last.sites[0].site == ODD
    assert list(in_the_last.sites[0].layers)[-1] == "head.3"


def test_what_cannot_be_traced_says_why(run, tmp_path):
    def refusal(folder, given=np.zeros((8, 8), np.uint8), **options):  # noqa: B008
        with pytest.raises(api.InputError) as caught:
            api.trace(folder, given, **options)
        return str(caught.value)

    assert "It has those of round 5, 4" in refusal(run, round=99)
    assert "it is float64 (8, 8)" in refusal(run, np.zeros((8, 8)))
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "private/provenance/whole-run.safetensors").write_bytes(b"cut short")
    assert "whole-run.safetensors is damaged" in refusal(copy)
    for absent, words in [("provenance", 'Add "provenance: {}"'), ("train", "was trained elsewhere")]:
        write_summary(summary_of(run) | {absent: None}, copy)
        assert words in refusal(copy)
    assert 'Did you mean "oslo"?' in fedcore("undo", run, "--site", "olso", "--out", tmp_path / "no", status=2).stderr


def test_undo_forgets_the_class_that_only_that_site_had_and_keeps_the_others_accounts(run, tmp_path):
    done = fedcore("undo", run, "--site", ODD, "--rounds", 2, "--out", undone := tmp_path / "undone")
    summary = summary_of(undone)
    assert "approximation" in done.stderr
    assert (list(summary["sites"]), summary["classes"]) == (["oslo", "tartu"], ["cat", "dog", "fox"])
    assert summary["undo"]["before"]["images"] == summary["undo"]["after"]["images"] == summary["test"]["images"]
    assert summary["undo"]["subtracted"]["loss"] != summary["undo"]["before"]["loss"]
    assert summary["test"]["accuracy"] == 1

    foxes = write_classes(tmp_path, {"fox": 2}, seed=9) / "fox"
    assert "fox" not in {trace.label for trace in api.trace(undone, foxes)}
    weights = Classifier.load(undone / "model.safetensors").weights
    whole = Contributions.load(undone / "private/provenance/whole-run.safetensors", weights)
    assert whole.sites == ["oslo", "tartu"]
    np.testing.assert_allclose(whole.weights + whole.by_site.sum(axis=0), whole.layout.vector(weights), atol=1e-4)
    page = (undone / "report.html").read_text()
    assert "Without &lt;b&gt;fox &amp; co" in page
    assert ODD not in page


def test_undoing_a_head_gives_the_model_of_a_run_that_never_had_the_site(nats_server, tmp_path):
    sites = [
        f"--site={name}={write_classes(tmp_path / name, {'cat': 12, 'dog': 12}, seed=ord(name))}" for name in "abc"
    ]
    spec = {"model": {"imageSize": 48}, "train": {"rounds": 2, "freezeBackbone": True}, "provenance": {}}
    for name, excluded in [("all", []), ("never", ["c"])]:
        fedcore(
            "run",
            write_experiment(tmp_path, **spec, participation={"exclude": excluded}),
            *sites,
            "--out",
            tmp_path / name,
        )
    fedcore("undo", tmp_path / "all", "--site", "c", "--out", tmp_path / "undone")
    whole, never, undone = (summary_of(tmp_path / name) for name in ("all", "never", "undone"))
    assert whole["model"]["sha256"] != undone["model"]["sha256"] == never["model"]["sha256"]
    assert undone["undo"]["retrained"]


def test_texts_are_trained_predicted_and_traced_with_no_copy_of_the_base_model(nats_server, tmp_path, monkeypatch):
    saved("gpt2", tmp_path / "models", monkeypatch)
    for site, (label, verb) in {"cattery": ("cat", "purrs"), "kennel": ("dog", "barks")}.items():
        rows = "".join(f'"the {label} {verb}, {"naps " * (n % 5)}{n}",{label}\n' for n in range(40))
        (tmp_path / f"{site}.csv").write_text(f"text,label\n{rows}")
    sites = ["--site=cattery=cattery.csv", "--site=kennel=kennel.csv", "--out=run"]
    wrong = write_experiment(tmp_path, model={"name": "small_cnn"}, train={})
    assert (
        "reads images, and the data at cattery, kennel holds texts"
        in fedcore("run", wrong, *sites, cwd=tmp_path, status=2).stderr
    )

    train = {"rounds": 8, "localEpochs": 2, "batchSize": 8, "learningRate": 1e-3}
    fedcore(
        "run",
        write_experiment(tmp_path, model={"name": "hf:ours/gpt2"}, train=train, provenance={}),
        *sites,
        cwd=tmp_path,
    )
    shutil.rmtree(tmp_path / "models")
    assert summary_of(tmp_path / "run")["test"]["accuracy"] == 1
    assert "On the test texts" in (tmp_path / "run/report.html").read_text()
    (tmp_path / "new.txt").write_text("the dog barks")
    rows = json.loads(
        fedcore("explain", "run", "the cat purrs", "new.txt", " ", "--json", cwd=tmp_path, status=2).stdout
    )
    found = [(row["input"], row["label"], row["sites"][0]["site"]) for row in rows]
    assert found == [("the cat purrs", "cat", "cattery"), ("new.txt", "dog", "kennel")]
    with pytest.raises(api.InputError, match=r"nwe\.txt does not exist"):
        api.trace(tmp_path / "run", "nwe.txt")


def test_adapters_alone_are_trained_traced_and_undone(nats_server, tmp_path, monkeypatch):
    saved("vit", tmp_path / "models", monkeypatch)
    holdings = {"a": {"cat": 20, "dog": 20}, "b": {"cat": 20, "dog": 20}, "c": {"cat": 20, "dog": 20, "fox": 40}}
    sites = [f"--site={name}={write_classes(tmp_path / name, own, seed=ord(name))}" for name, own in holdings.items()]
    model, train = {"name": "hf:ours/vit", "imageSize": 32}, {"rounds": 5, "learningRate": 1e-2, "lora": {}}
    experiment = write_experiment(tmp_path, model=model, train=train, provenance={})
    fedcore("run", experiment, *sites, "--out", run := tmp_path / "run")
    before, after = model_of(pretrained=True, **model).weights, Classifier.load(run / "model.safetensors").weights
    changed = {name for name in before if name.startswith("backbone.") and (before[name] != after[name]).any()}
    assert all("classifier" in name for name in changed)
    assert all(array.any() for name, array in after.items() if "lora_b" in name)

    fox = write_classes(tmp_path, {"fox": 1}, seed=9) / "fox"
    assert [(trace.label, trace.sites[0].site) for trace in api.trace(run, fox)] == [("fox", "c")]
    fedcore("undo", run, "--site", "c", "--rounds", 2, "--out", tmp_path / "undone")
    assert api.trace(tmp_path / "undone", fox)[0].label != "fox"
