"""The drift reference in whole runs: on real chest X-rays, and under sites' policies."""

import csv
import json
import shutil

import pytest

from fedcore import api
from fedcore.hub.client import request_for
from fedcore.pipeline.conduct import conduct
from fedcore.runs.summary import summarise
from tests.commands import fedcore, printed, write_experiment
from tests.harness import RUN, asynchronous
from tests.pictures import write_classes
from tests.privacy.hubs import deployed, hub_of, masked, on_a_hub, run_at, unmasked

TASKS = {"SumDescriptors", "CountDistances"}


@pytest.fixture(scope="module")
def chest(nats_server, real_data, tmp_path_factory):
    """A run on most of the NIH's X-rays, beside plain folders of its others and of another hospital's."""
    folder = tmp_path_factory.mktemp("chest")
    with (real_data / "chest/labels.csv").open() as table:
        rows = list(csv.DictReader(table))
    own, other = ([row for row in rows if row["source"] == source] for source in ("nih", "hannover"))
    places = {"unseen": own[:100], "other": other[:100]} | {
        f"sexes/{sex}": [r for r in own[100:] if r["sex"] == sex] for sex in "FM"
    }
    for place, chosen in places.items():
        (folder / place).mkdir(parents=True)
        for row in chosen:
            shutil.copy(real_data / "chest" / row["file"], folder / place)
    experiment = write_experiment(folder, model={"name": "resnet18", "imageSize": 64}, train={"rounds": 1})
    fedcore("run", experiment, "--data", folder / "sexes", "--sites", 2, "--out", folder / "run")
    shutil.copytree(folder / "run", folder / "shared", ignore=shutil.ignore_patterns("private"))
    return folder


def test_another_hospitals_images_have_drifted_and_unseen_ones_have_not(chest):
    assert json.loads(fedcore("drift", chest / "shared", "--data", chest / "other", "--json").stdout)["drifted"] is True
    assert api.Run(chest / "shared").drift(chest / "unseen")["drifted"] is False
    assert printed("drift", chest / "run", "--data", chest / "unseen").startswith("No drift was found")


def test_a_church_is_unfamiliar_to_a_model_of_x_rays(chest, real_data):
    churches, run = sorted((real_data / "imagenet-nette5/church").iterdir())[:20], api.Run(chest / "shared")
    assert [one.unfamiliar for one in run.predict(churches)] == [True] * 20
    assert sum(one.unfamiliar for one in run.predict(chest / "unseen")) <= 5
    assert "UNFAMILIAR" in printed("predict", chest / "run", churches[0])
    assert json.loads(printed("explain", chest / "run", churches[0], "--json", "--out", chest / "case.html"))[0][
        "unfamiliar"
    ]
    assert "do not rely on the answer" in (chest / "case.html").read_text()


def test_too_few_examples_get_no_verdict(chest, tmp_path):
    for file in sorted((chest / "other").iterdir())[:5]:
        shutil.copy(file, tmp_path)
    assert "10 patients or more" in fedcore("drift", chest / "run", "--data", tmp_path, status=2).stderr


def sites_in(folder, each=30):
    return {
        name: write_classes(folder / name, {"cat": each, "dog": each}, seed=seed) for seed, name in enumerate("abc")
    }


@asynchronous
async def test_by_default_its_sums_are_masked_and_each_site_has_a_curve(nats_server, tmp_path):
    async with hub_of(nats_server, tmp_path, sites := sites_in(tmp_path)) as bed:
        summary = summarise(await run_at(bed, on_a_hub(sites, train={"rounds": 1})))
        assert masked(bed) - unmasked(bed) >= TASKS
    assert summary["driftReference"] == {"patients": 180, "numbers": 60}
    (record,), sizes = summary["train"]["rounds"], [own["val"] for own in summary["sites"].values()]
    pooled = sum(size * own["loss"] for size, own in zip(sizes, record["valBySite"].values(), strict=True)) / sum(sizes)
    assert pooled == pytest.approx(record["val"]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("spec", "patients"),
    [
        ({"privacy": {"noiseMultiplier": 1}}, None),
        ({"evaluation": {"driftReference": False}}, None),
        (
            {"privacy": {"noiseMultiplier": 1, "secureAggregation": True}, "evaluation": {"driftReference": True}},
            "held out",
        ),
    ],
)
@asynchronous
async def test_with_noise_it_is_made_only_on_request_and_of_no_training_example(nats_server, tmp_path, spec, patients):
    async with hub_of(nats_server, tmp_path, sites := sites_in(tmp_path)) as bed:
        summary = summarise(await run_at(bed, on_a_hub(sites, train={"rounds": 1}, **spec)))
        sent = masked(bed) | unmasked(bed)
    if patients is None:
        assert (summary["driftReference"], TASKS & sent) == (None, set())
    else:
        assert summary["driftReference"]["patients"] == sum(
            own["val"] + own["test"] for own in summary["sites"].values()
        )
        assert "reference" in [row["kind"] for row in summary["privacy"]["outsideBudget"]]
        assert "SendOwnValidation" not in sent


@asynchronous
async def test_a_site_that_does_not_allow_it_costs_the_run_only_its_reference(nats_server, tmp_path):
    async with hub_of(nats_server, tmp_path, sites := sites_in(tmp_path), started=["a", "b"]) as bed:
        await bed.start("c", policy=deployed(tasks=["train", "evaluate"]))
        experiment = on_a_hub(sites, train={"rounds": 1})
        await bed.hub.propose(request_for(experiment, RUN).proposal)
        fed = bed.coordinator(experiment.spec)
        bed.run.is_proposed = True
        summary = summarise(await conduct(fed, experiment))
        assert not TASKS & (masked(bed) | unmasked(bed))
    assert summary["test"]["images"]
    assert summary["driftReference"]["whyNone"].startswith('c: Its policy does not allow "reference" tasks')
