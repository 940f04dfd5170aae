"""`run --from`: a continued run gives the same results as one that had all its rounds from the start."""

import shutil

import pytest

from fedcore import api
from tests.commands import fedcore, kill_in_a_round, started, summary_of, write_experiment
from tests.pictures import write_classes

SGD = {"optimizer": "sgd", "momentum": 0, "learningRate": 0.05}


@pytest.fixture(scope="module")
def data(nats_server, tmp_path_factory):
    """Some labels are wrong, so that the last round need not be the best."""
    folder = write_classes(tmp_path_factory.mktemp("data") / "pets", {"cat": 40, "dog": 40}, size=16)
    for file in sorted((folder / "dog").iterdir())[:12]:
        file.rename(folder / "cat" / f"dog-{file.name}")
    return folder


def spec_with(rounds, train=(), **spec):
    return {"model": {"name": "small_cnn", "imageSize": 28}, "train": {"rounds": rounds, **dict(train)}, **spec}


def run(out, spec, **where):
    return api.run({"metadata": {"name": "test"}, "spec": {"dataset": "data", **spec}}, out=out, quiet=True, **where)


def results_in(folder):
    files = [
        *folder.glob("*.safetensors"),
        *folder.glob("private/**/*.safetensors"),
        *folder.glob("private/sites/*/account.*"),
    ]
    found = {(file.parent.name if file.parent != folder else "", file.stem): file.read_bytes() for file in files}
    summary = summary_of(folder)
    return found | {key: summary[key] for key in ("model", "test")} | {"rounds": summary["train"]["rounds"]}


@pytest.fixture(scope="module")
def four(data):
    return run(data.parent / "four", spec_with(4, provenance={}, monitor={"probeImages": 2}), data=data, sites=3)


def test_four_rounds_and_four_more_are_eight_even_if_killed_on_the_way(four, data, tmp_path):
    spec = spec_with(8, provenance={}, monitor={"probeImages": 2})
    eight = run(tmp_path / "eight", spec, data=data, sites=3)
    command = ["run", write_experiment(tmp_path, **spec), "--from", four.folder, "--out", tmp_path / "on"]
    kill_in_a_round(started(*command), tmp_path / "on", replies=4)
    assert "Going on from round 4 to round 8." in fedcore(*command).stderr
    assert results_in(tmp_path / "on") == results_in(eight.folder)
    readings = [
        [one["faithfulness"] for one in own["monitor"]["rounds"]]
        for own in (summary_of(tmp_path / "on"), eight.summary)
    ]
    assert readings[0] == readings[1]


@pytest.mark.parametrize(
    ("train", "spec"),
    [
        ({"strategy": "fedavgm", "overrides": [{"fromRound": 2, "toRound": 2, "learningRate": 1}]}, {"provenance": {}}),
        ({"strategy": "scaffold", **SGD}, {"participation": {"fraction": 0.67}}),
        ({"personalize": "head", "compression": "int8"}, {}),
        ({}, {"provenance": {}, "privacy": {"secureAggregation": True}}),
    ],
    ids=["momentum after a bad round", "control variates", "own layers and residuals", "contributions at the sites"],
)
def test_the_state_of_the_hub_and_of_the_sites_goes_on_too(data, tmp_path, train, spec):
    whole = run(tmp_path / "whole", spec_with(4, train, **spec), data=data, sites=3)
    half = run(tmp_path / "half", spec_with(2, train, **spec), data=data, sites=3)
    on = run(tmp_path / "on", spec_with(2, train, **spec), go_on_from=half.folder)  # unchanged, it adds 2 rounds
    assert results_in(on.folder) == results_in(whole.folder)
    assert on.summary["warnings"] == whole.summary["warnings"]


def test_the_privacy_that_was_spent_stays_spent(data, tmp_path):
    def noisy(rounds):
        return spec_with(rounds, privacy={"noiseMultiplier": 1})

    half, whole = (run(tmp_path / str(rounds), noisy(rounds), data=data, sites=2) for rounds in (1, 3))
    on = run(tmp_path / "on", noisy(3), go_on_from=half.folder)
    assert on.summary["privacy"]["epsilon"] == pytest.approx(whole.summary["privacy"]["epsilon"])
    assert on.summary["privacy"]["epsilon"] > half.summary["privacy"]["epsilon"]


def test_one_more_analysis_trains_no_further(four, tmp_path):
    spec = spec_with(4, provenance={}, monitor={"probeImages": 2}, evaluation={"recalibrate": True})
    on = run(tmp_path / "on", spec, go_on_from=four.folder)
    assert (on.summary["model"], on.summary["train"]["rounds"]) == (
        four.summary["model"],
        four.summary["train"]["rounds"],
    )
    assert on.summary["decision"]["temperature"]
    assert [one["round"] for one in on.summary["monitor"]["probes"][0]["heatmaps"]] == [
        four.summary["train"]["bestRound"]
    ]
    assert results_in(on.folder)["provenance", "whole-run"] == results_in(four.folder)["provenance", "whole-run"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (spec_with(8) | {"model": {"name": "resnet18"}}, "spec.model.name is resnet18, and was small_cnn"),
        (spec_with(8, privacy={"noiseMultiplier": 1}), "spec.privacy.noiseMultiplier is 1.0, and was 0.0"),
        (spec_with(8, {"strategy": "fedadam"}), "spec.train.strategy"),
        (spec_with(8, evaluation={"folds": 2}), "trains from the first round"),
    ],
)
def test_what_would_make_the_results_untrue_is_refused(four, tmp_path, spec, words):
    with pytest.raises(api.InputError, match=words):
        run(tmp_path / "on", spec, go_on_from=four.folder)
    assert not (tmp_path / "on").exists()


def test_a_copy_without_its_private_part_says_what_it_lacks(four, data, tmp_path):
    shutil.copytree(four.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("private"))
    with pytest.raises(api.InputError, match="has no private/ folder"):
        run(tmp_path / "on", spec_with(8), go_on_from=tmp_path / "copy", data=data, sites=3)
