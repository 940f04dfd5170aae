import csv

import pytest
import yaml

from fedcore.analyses.label_errors.review import Review
from fedcore.runs.report import findings_of
from fedcore.runs.summary import summarise
from tests.commands import fedcore, summary_of, write_experiment
from tests.harness import RUN, asynchronous
from tests.pictures import write_classes
from tests.privacy.hubs import hub_of, masked, on_a_hub, run_at, unmasked

SPEC = {"train": {"rounds": 1}, "labelErrors": {"embedSize": 56}}


def sites_in(folder, misfiled):
    """At c, so many dogs lie in the cats' folder."""
    sites = {name: write_classes(folder / name, {"cat": 30, "dog": 40}, seed=seed) for seed, name in enumerate("abc")}
    for number in range(misfiled):
        (sites["c"] / f"dog/2-{number}.png").rename(sites["c"] / f"cat/dog{number}.png")
    return sites


def kinds_in(summary):
    return [one.kind for one in findings_of(summary) if (one.kind or "").startswith("labels")]


@pytest.mark.parametrize("misfiled", [0, 18])
@asynchronous
async def test_a_site_gets_its_own_list_and_only_counts_leave_in_the_open(nats_server, tmp_path, misfiled):
    async with hub_of(nats_server, tmp_path, sites := sites_in(tmp_path, misfiled)) as bed:
        summary = summarise(await run_at(bed, on_a_hub(sites, **SPEC, provenance={})))
        assert {"SumMoments", "TryPenalties", "SumClassScores"} <= masked(bed) - unmasked(bed)
    lists = {site: Review.load(tmp_path / "state" / site, RUN).doubts for site in sites}
    assert lists["a"] == lists["b"] == []
    assert all(one.file.startswith("cat/dog") and one.suggested == "dog" for one in lists["c"])
    assert summary["labelErrors"]["listed"] == len(lists["c"]) >= 0.75 * misfiled
    assert [(one["site"], one["class"], one["takenFor"]) for one in summary["suspects"]] == [("c", "dog", "cat")][
        :misfiled
    ]
    assert kinds_in(summary) == ["labels" if misfiled else "labels-not-found"]


@asynchronous
async def test_with_masks_and_noise_no_site_is_tested_and_no_training_image_is_read(nats_server, tmp_path):
    privacy = {"secureAggregation": True, "noiseMultiplier": 1}
    async with hub_of(nats_server, tmp_path, sites := sites_in(tmp_path, 18)) as bed:
        summary = summarise(await run_at(bed, on_a_hub(sites, **SPEC, privacy=privacy)))
        assert "ListDoubts" not in unmasked(bed)
    assert (kinds_in(summary), summary["labelErrors"]["bySite"]) == (["labels-untested"], {})
    assert summary["labelErrors"]["examples"] == sum(own["val"] + own["test"] for own in summary["sites"].values())
    assert "labels" in [row["kind"] for row in summary["privacy"]["outsideBudget"]]


def test_decisions_in_a_copy_of_the_list_mend_the_next_run(nats_server, tmp_path):
    sites, experiment = sites_in(tmp_path, 18), write_experiment(tmp_path, model={"name": "small_cnn"}, **SPEC)

    def run(out):
        fedcore("run", experiment, *(f"--site={name} & co={path}" for name, path in sites.items()), "--out", out)
        return summary_of(out)

    first = tmp_path / "first"
    assert run(first)["suspects"]
    rows = list(csv.DictReader((first / "private/review/c %26 co.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0])[:4] == ["file", "label", "suggested", "score"]
    assert (first / "private/review/c %26 co.html").read_text().count("<img") == len(rows) >= 14
    assert not any(b"dog0.png" in path.read_bytes() for path in first.glob("*.*"))

    with (tmp_path / "decided.csv").open("w") as decided:
        csv.writer(decided).writerows([rows[0], *((row | {"decision": row["suggested"]}).values() for row in rows)])
    sites["c"] = tmp_path / "c.yaml"
    sites["c"].write_text(yaml.safe_dump({"path": "c", "corrections": "decided.csv"}))
    second = run(tmp_path / "second")
    assert second["suspects"] == []
    assert second["labelErrors"]["listed"] <= 18 - len(rows)
