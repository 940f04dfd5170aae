import numpy as np
import pytest

from fedcore.analyses.evaluation.paired import paired
from fedcore.pipeline.conduct import conduct
from fedcore.problems.cases import ClassCases
from fedcore.protocol.sums import added
from fedcore.runs.folder import write_run_folder
from tests.commands import summary_of
from tests.harness import asynchronous, experiment_of, federation
from tests.pictures import write_classes


def test_a_changes_interval_is_that_of_a_paired_bootstrap_by_patient_over_all_sites():
    random, patients = np.random.default_rng(0), np.repeat(np.arange(300), 3)
    labels = random.integers(0, 2, 300)[patients]
    first = np.eye(2)[labels] + random.normal(size=(300, 2))[patients]
    second = first + random.normal(size=(300, 2))[patients]
    at_sites = [
        paired(*(ClassCases(own[rows], labels[rows], patients[rows]) for own in (first, second)), positive=1)
        for rows in (slice(300), slice(300, 900))
    ]
    changes = added(at_sites[0], at_sites).changes()

    def change_of_ppv(rows):
        return labels[rows][second[rows].argmax(1) == 1].mean() - labels[rows][first[rows].argmax(1) == 1].mean()

    resampled = [change_of_ppv(3 * random.integers(0, 300, 300)) for _ in range(2000)]
    assert changes["ppv"].value == pytest.approx(change_of_ppv(slice(None)))
    assert changes["ppv"].interval == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.008)


@asynchronous
async def test_the_only_site_with_a_class_is_worth_that_class_and_a_like_site_nothing(nats_server, tmp_path):
    sites = {name: write_classes(tmp_path / name, {"cat": 30, "dog": 30}, seed=ord(name)) for name in "abc"}
    write_classes(sites["c"], {"fox": 60})
    spec = {"model": {"name": "small_cnn"}, "train": {"rounds": 3}, "evaluation": {"leaveOneSiteOut": True}}
    experiment = experiment_of(**spec).for_sites(3)
    async with federation(nats_server, tmp_path, sites) as bed:
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment), tmp_path / "run")
    summary = summary_of(tmp_path / "run")
    worth = {one["site"]: one["changeWithout"]["accuracy"] for one in summary["leaveOneSiteOut"]["sites"]}
    assert worth["c"]["value"] == pytest.approx(-sum(summary["test"]["confusion"][2]) / summary["test"]["images"])
    assert worth["a"]["interval"][0] < worth["a"]["value"] == 0
    assert [one["sites"] for one in summary["findings"] if one["kind"] == "worth"] == [["c"]]
    assert "What each site is worth" in (tmp_path / "run/report.html").read_text()
