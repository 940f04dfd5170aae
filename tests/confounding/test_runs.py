"""The check for site confounding over the real bus: on planted logits in each mode, and on real images."""

import csv

import numpy as np
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from fedcore.analyses.base import RunContext
from fedcore.analyses.confounding.analysis import ConfoundingAnalysis
from fedcore.analyses.evaluation.analysis import EvaluationAnalysis
from fedcore.pipeline.conduct import _results, conduct
from fedcore.runs.folder import write_run_folder
from fedcore.runs.report import findings_of
from fedcore.runs.summary import summarise
from tests.commands import summary_of
from tests.evaluation.planted import MODES, Planted
from tests.harness import asynchronous, experiment_of, federation
from tests.privacy.hubs import masked, unmasked

SKEWED = {"a": (90, 30), "b": (60, 60), "c": (15, 90)}  # each site's healthy and ill patients, in each split
TASKS = {"DescribeCaseMix", "CompareWithSites"}


def planted_sites(monkeypatch, sizes, tint, task="multiclass"):
    """The model's score is the site's share of ill patients, and a little of the truth. `tint` shows the site."""
    planted, random = Planted(monkeypatch, ["age"] if task == "regression" else ["healthy", "ill"], task), rng()
    for site, counts in sizes.items():
        for split, is_ill in ((split, ill) for split in ("train", "val", "test") for ill in np.repeat([0, 1], counts)):
            score = 6 * counts[1] / sum(counts) - 3 + 0.5 * is_ill + random.normal()
            label = {"multiclass": is_ill, "multilabel": [1 - is_ill, is_ill], "regression": 42.0 + 16 * is_ill}[task]
            planted.add(site, split, label, [[score] if task == "regression" else [-score / 2, score / 2]])

    def measured(_, site, example):
        return rng(int(example.file)).normal(size=7) + np.eye(7)[1] * tint * ord(site.name)

    monkeypatch.setattr("fedcore.analyses.confounding.tasks.CaseMixTask._measured", measured)
    return planted


def rng(seed=0):
    return np.random.default_rng(seed)


@asynchronous
async def checked(planted, server, folder, mode="one owner"):
    async with planted.hub(server, folder, mode) as fed:
        context = RunContext(planted.experiment, planted.census, planted.model())
        for analysis in (EvaluationAnalysis(), ConfoundingAnalysis()):
            context.add(await analysis.run_in_context(fed, context))
        return summarise(_results(context, "", await fed.participation_by_step()))


@pytest.mark.parametrize("mode", MODES)
def test_the_figures_equal_scikit_learns_in_every_mode(nats_server, tmp_path, monkeypatch, mode):
    planted = planted_sites(monkeypatch, SKEWED, tint=1)
    found = (summary := checked(planted, nats_server, tmp_path, mode))["confounding"]
    by_site = {site: planted.pooled("test", lambda at, _, site=site: at == site) for site in SKEWED}
    areas = [roc_auc_score(truth, logits[:, 1]) for logits, truth in by_site.values()]
    assert found["withinSite"]["auroc"] == pytest.approx(np.average(areas, weights=np.prod([*SKEWED.values()], axis=1)))
    assert found["withinSite"]["auroc"] < summary["test"]["auroc"] - 0.1
    assert found["siteOnly"]["accuracy"] == pytest.approx((90 + 60 + 90) / 345)
    if mode == "secure aggregation":
        assert found["siteOnly"]["auroc"] is found["byClass"]["ill"]["shares"] is None
        assert "class counts" in found["siteOnly"]["whyNull"]["auroc"]
    else:
        shares = np.concatenate([np.full(len(truth), truth.mean()) for _, truth in by_site.values()])
        assert found["siteOnly"]["auroc"] == pytest.approx(roc_auc_score(planted.pooled("test")[1], shares))
    if mode != "one owner":
        assert masked(planted.bed) - unmasked(planted.bed) >= TASKS

    first = findings_of(summary)[0]
    assert (found["flagged"], found["differences"], first.kind) == (True, ["redness"], "site-confounding")
    assert first.sentence.startswith("The site gives away the label")
    assert list(first.sites) == ([] if mode == "secure aggregation" else ["a", "c"])


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_labels_and_numbers_are_checked_too(nats_server, tmp_path, monkeypatch, task):
    summary = checked(planted_sites(monkeypatch, SKEWED, 1, task), nats_server, tmp_path)
    assert list(summary["confounding"]["byClass"]) == (["age above 50"] if task == "regression" else ["healthy", "ill"])
    assert findings_of(summary)[0].sentence.startswith("The site gives away the label")


@pytest.mark.parametrize(
    ("sizes", "tint", "looks"),
    [(SKEWED, 0, "alike"), (dict.fromkeys("abc", (60, 30)), 1, "different")],
    ids=["label skew alone", "cameras alone"],
)
def test_neither_case_mix_nor_looks_alone_is_a_finding(nats_server, tmp_path, monkeypatch, sizes, tint, looks):
    summary = checked(planted_sites(monkeypatch, sizes, tint), nats_server, tmp_path)
    assert (summary["confounding"]["flagged"], summary["confounding"]["looks"]) == (False, looks)
    (told,) = (finding for finding in findings_of(summary) if finding.evidence == "confounding")
    assert (told.kind, told.flag) == ("site-confounding-not-found", "Not found")
    assert told.sentence.endswith("miss a small mark." if looks == "alike" else "above 52%, where chance gives 50%.")
    assert findings_of(summary)[-1] == told


def test_a_skew_among_too_few_patients_is_not_cleared(nats_server, tmp_path, monkeypatch):
    summary = checked(planted_sites(monkeypatch, {"a": (8, 4), "b": (4, 8)}, tint=1), nats_server, tmp_path)
    assert [one.kind for one in findings_of(summary) if one.evidence == "confounding"] == ["site-confounding-untested"]


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"a": (8, 0), "b": (0, 8), "c": (8, 0)}, "Site and label cannot be told apart"),
        ({"a": (60, 0), "b": (60, 12), "c": (60, 0)}, "Only one site has training images of ill (b)"),
        ({"a": (30, 1), "b": (1, 30)}, "too few patients of any class to check"),
    ],
)
def test_what_cannot_be_tested_is_no_all_clear(nats_server, tmp_path, monkeypatch, sizes, words):
    first = findings_of(checked(planted_sites(monkeypatch, sizes, tint=0), nats_server, tmp_path))[0]
    assert first.is_concern
    assert words in first.sentence


@asynchronous(seconds=600)
async def run_on(table, site_column, sites, server, folder, **dataset):
    """One round of a small model, on up to 300 of each site's images."""
    rows, data = list(csv.DictReader(table.open())), {}
    for site in sites:
        own = [row for row in rows if row[site_column] == site]
        with (folder / f"{site}.csv").open("w") as file:
            (writer := csv.DictWriter(file, list(rows[0]))).writeheader()
            writer.writerows(own[row] for row in rng().permutation(len(own))[:300])
        data[site] = folder / f"{site}.yaml"
        data[site].write_text(yaml.safe_dump({"path": f"{site}.csv", "images": str(table.parent), **dataset}))
    experiment = experiment_of(model={"name": "small_cnn", "imageSize": 32}, train={"rounds": 1, "localEpochs": 1})
    async with federation(server, folder, data) as bed:
        results = await conduct(bed.coordinator((experiment := experiment.for_sites(len(sites))).spec), experiment)
    write_run_folder(results, folder / "run")
    return summary_of(folder / "run")


def test_x_rays_from_one_source_for_each_label_are_no_evidence(nats_server, tmp_path, real_data):
    table, columns = real_data / "chest/labels.csv", {"label": "covid"}
    first = run_on(table, "source", ["nih", "hannover"], nats_server, tmp_path, columns=columns)["findings"][0]
    assert (first["kind"], first["toCheck"], first["sites"]) == ("site-confounding", True, ["hannover", "nih"])
    assert first["text"].startswith("Site and label cannot be told apart")
    assert "no evidence" in first["text"]


def test_the_clinic_gives_away_whether_a_lesion_is_malignant(nats_server, tmp_path, real_data):
    classes = dict.fromkeys(("akiec", "bcc", "mel"), "malignant") | dict.fromkeys(("bkl", "df", "nv", "vasc"), "benign")
    sites = ["rosendahl", "vidir_modern", "vidir_molemax", "vienna_dias"]
    summary = run_on(real_data / "ham10000/labels.csv", "dataset", sites, nats_server, tmp_path, classes=classes)
    assert summary["findings"][0]["sites"][0] == "vidir_molemax"
    assert "differ between sites, most in colour" in summary["findings"][0]["text"]
    assert 'id="confounding"' in (tmp_path / "run/report.html").read_text()


def test_styles_that_have_the_same_classes_raise_no_alarm(nats_server, tmp_path, real_data):
    styles = ["art_painting", "cartoon", "photo", "sketch"]
    found = run_on(real_data / "pacs/labels.csv", "domain", styles, nats_server, tmp_path)["confounding"]
    assert (found["flagged"], found["looks"]) == (False, "different")
