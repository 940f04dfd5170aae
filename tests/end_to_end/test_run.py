import json
import shutil

import pytest
from PIL import Image

from fedcore.models.inputs import read_inputs
from fedcore.runs.folder import read_model
from fedcore.runs.inference import predictions
from fedcore.runs.layout import EVENTS
from fedcore.spec.loading import load_experiment
from tests.commands import SMALL, fedcore, summary_of, write_experiment
from tests.needs import REPOSITORY
from tests.pictures import write_classes

ODD_SITE, ODD_CLASS = "Tartu <b>.*", "<img src=x onerror=alert(1)>"
COMMAND = ["run", "experiment.yaml", "--site", f"{ODD_SITE}=a", "--site", "oslo=b", "--out", "my run"]


@pytest.fixture(scope="module")
def finished(nats_server, tmp_path_factory):
    here = tmp_path_factory.mktemp("run")
    write_classes(here / "a", {"cat": 25, ODD_CLASS: 25, "fox": 25, "owl": 0})
    write_classes(here / "b", {"cat": 25, "fox": 25}, seed=1)
    (here / "b/cat/broken.jpg").write_bytes(b"\xff\xd8\xff\xe0 cut short")
    concepts = {"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28, "named": 0}
    train, evaluation = SMALL["train"] | {"personalize": "head"}, {"baselines": ["centralised", "alone"]}
    write_experiment(here, **SMALL | {"train": train}, evaluation=evaluation, monitor={}, concepts=concepts)
    return here, fedcore(*COMMAND, cwd=here)


def test_the_run_folder_holds_what_the_manual_says(finished):
    here, done = finished
    summary = summary_of(here / "my run")
    assert (summary["format"], summary["state"], summary["classes"]) == (1, "Succeeded", [ODD_CLASS, "cat", "fox"])
    assert {site: sum(counts.values()) for site, counts in summary["sites"].items()} == {ODD_SITE: 75, "oslo": 51}
    assert [record["sites"] for record in summary["train"]["rounds"]] == [[ODD_SITE, "oslo"]] * 3
    assert [concept["id"] for concept in summary["concepts"]][2:] == ["cat/1", "cat/2", "fox/1", "fox/2"]
    assert load_experiment(here / "my run/experiment.yaml") == load_experiment(here / "experiment.yaml").for_sites(2)
    assert not (here / "my run/private/.work").exists()
    assert "Report: my run/report.html" in done.stdout


def test_baselines_train_on_the_pooled_and_on_each_sites_images_and_meet_the_same_test(finished):
    summary = summary_of(finished[0] / "my run")
    federated, centralised, _, oslo = baselines = summary["baselines"]
    assert [(one["kind"], one["site"]) for one in baselines] == [
        ("federated", None),
        ("centralised", None),
        ("alone", ODD_SITE),
        ("alone", "oslo"),
    ]
    assert {one["test"]["images"] for one in baselines} == {sum(counts["test"] for counts in summary["sites"].values())}
    assert (centralised["test"]["accuracy"], oslo["test"]["byClass"][ODD_CLASS]["sensitivity"]) == (1, 0)
    assert federated["faithfulness"] == summary["monitor"]["rounds"][federated["bestRound"] - 1]["faithfulness"]
    assert len({one["faithfulness"]["mean"] for one in baselines}) == 4


def test_tensorboard_reads_every_rounds_figures(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    summary, events = summary_of(run := finished[0] / "my run"), EventAccumulator(str(run / "tensorboard")).Reload()
    for tag, expected in {
        "val/loss": {record["round"]: record["val"]["loss"] for record in summary["train"]["rounds"]},
        "drift/oslo": {r["round"]: r["bySite"]["oslo"]["drift"] for r in summary["monitor"]["rounds"][1:]},
    }.items():
        assert [event.step for event in events.Scalars(tag)] == list(expected)
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(list(expected.values()))


def test_the_federations_rounds_were_plotted_as_they_came_and_no_baselines(finished):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    at_once, at_the_end = written = ([], [])
    has_ended = False
    for event in LegacyEventFileLoader(str(finished[0] / "my run" / EVENTS)).Load():
        has_ended |= event.HasField("session_log") and event.step == 0
        written[has_ended].extend((event.step, value.tag, value.simple_value) for value in event.summary.value)
    assert {(3, "val/macroF1"), (3, "monitor/faithfulness")} <= {(step, tag) for step, tag, _ in at_once}
    assert set(at_once) < set(at_the_end)


def test_explain_draws_a_heatmap_for_each_image_with_a_sites_own_model(finished, tmp_path):
    run, photos = finished[0] / "my run", write_classes(tmp_path / "photos", {"cat": 1, "fox": 1}, size=300, seed=9)
    rows = json.loads(fedcore("explain", run, photos, "--site", "oslo", "--json", cwd=tmp_path).stdout)
    assert [(row["label"], row["heatmap"]) for row in rows] == [
        ("cat", "heatmaps/9-0.heatmap.png"),
        ("fox", "heatmaps/9-0-2.heatmap.png"),
    ]
    assert Image.open(tmp_path / rows[1]["heatmap"]).size == (300, 300)
    cat = list(read_inputs(read_model(run).card, [photos / "cat/9-0.png"], print))
    own, shared = (next(predictions(read_model(run, site), cat)).probabilities for site in ("oslo", None))
    assert rows[0]["probabilities"] == pytest.approx(own, rel=1e-3)
    assert own != pytest.approx(shared, rel=1e-3)
    assert 'Did you mean "oslo"?' in fedcore("explain", run, photos, "--site", "olso", status=2).stderr


def test_a_state_dict_is_audited_as_it_is_and_other_weights_are_another_run(finished, tmp_path):
    import torch

    here, model = finished[0], read_model(finished[0] / "my run")
    state = {name: torch.tensor(array) for name, array in model.weights.items()}
    torch.save(state, tmp_path / "theirs.pt")
    file = write_experiment(tmp_path, model={"name": "small_cnn", "weights": "theirs.pt"}, monitor={})
    command = ["run", file, *COMMAND[2:-1], tmp_path / "audit"]
    assert "squeezed to 32 px and normalised as for ImageNet" in fedcore(*command, cwd=here).stderr
    audit, trained = summary_of(tmp_path / "audit"), summary_of(here / "my run")
    assert audit["test"] == trained["test"]
    assert audit["monitor"]["rounds"][0]["faithfulness"] == trained["baselines"][0]["faithfulness"]
    torch.save(state | {"head.3.bias": torch.zeros(3)}, tmp_path / "theirs.pt")
    assert "a run of other weights" in fedcore(*command, cwd=here, status=2).stderr


def test_a_broken_image_and_an_empty_class_are_reported_and_the_run_goes_on(finished):
    here, done = finished
    assert "Skipping b/cat/broken.jpg: " in done.stderr
    assert 'The folder "owl" holds no usable images' in done.stderr
    assert summary_of(here / "my run")["sites"]["oslo"]["skipped"] == 1


def test_a_moved_run_predicts_and_rebuilds_its_report(finished, tmp_path):
    here, _ = finished
    moved = shutil.copytree(here / "my run", tmp_path / "moved")
    (moved / "report.html").unlink()
    fedcore("report", moved)
    assert (moved / "report.html").read_bytes() == (here / "my run/report.html").read_bytes()

    fox, cat = write_classes(tmp_path, {"fox": 1, "cat": 1}, size=50, seed=9) / "fox/9-0.png", tmp_path / "cat"
    done = fedcore("predict", moved, fox, here / "b/cat/broken.jpg", cat, "--json", status=2)
    rows = json.loads(done.stdout)
    assert [(row["input"], row["label"]) for row in rows] == [(str(fox), "fox"), (str(cat / "9-0.png"), "cat")]
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1)
    assert "broken.jpg" in done.stderr


def test_the_same_command_does_nothing_and_another_run_is_refused(finished, tmp_path):
    here = shutil.copytree(finished[0], tmp_path / "copy")
    before = {path: path.stat().st_mtime_ns for path in (here / "my run").rglob("*")}
    assert "already finished" in fedcore(*COMMAND, cwd=here).stderr
    write_classes(here / "b", {"cat": 1}, seed=2)
    assert "a run on other data" in fedcore(*COMMAND, cwd=here, status=2).stderr
    (here / "experiment.yaml").write_text((here / "experiment.yaml").read_text() + "  seed: 5\n")
    assert "spec.seed was 0, and is now 5" in fedcore(*COMMAND, cwd=here, status=2).stderr
    assert {path: path.stat().st_mtime_ns for path in (here / "my run").rglob("*")} == before


def test_the_report_shows_everything_offline_and_users_text_stays_text(finished, chromium):
    from playwright.sync_api import sync_playwright

    run = finished[0] / "my run"
    summary, requests = summary_of(run), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            offline=True, viewport={"width": 400, "height": 800}
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run / "report.html").as_uri())
        assert page.locator("#concepts h3").all_inner_texts() == summary["classes"]
        assert ODD_SITE in page.locator("#sites td").all_inner_texts()
        assert page.locator("#training img").count() == 2
        assert page.locator("#baselines tr").count() == 5
        assert page.locator("#monitor .strip img").count() == 2 * 4 * (1 + 3)
        assert page.inner_text("#confusion tr:last-child td:last-child") == str(summary["test"]["confusion"][2][2])
        for number, concept in enumerate(summary["concepts"]):
            assert page.inner_text(f"#concept-{number} .tcav") == f"{concept['tcav']['score']:.2f}"
            assert page.locator(f"#concept-{number} img").count() == len(concept["gallery"]) > 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    own = ("data:", f"{run.as_uri()}/private/")
    assert [url for url in requests if not url.startswith(own)] == [(run / "report.html").as_uri()]


def test_a_fault_found_before_any_work_leaves_the_folder_free_for_the_corrected_command(nats_server, tmp_path):
    write_classes(tmp_path / "a", {"cat": 5, "dog": 5})
    write_experiment(tmp_path, **SMALL, concepts={"layer": "blok2"})
    done = fedcore("run", "experiment.yaml", "--site", "a=a", "--out", "run", cwd=tmp_path, status=2)
    assert 'Did you mean "block2"?' in done.stderr
    assert not list((tmp_path / "run").iterdir())


def test_small_cnn_passes_97_percent_on_mnist_with_four_sites(nats_server, real_data, tmp_path):
    fedcore("run", REPOSITORY / "examples/digits.yaml", "--data", real_data / "mnist", "--sites", 4, "--out", tmp_path)
    summary = summary_of(tmp_path)
    assert sum(counts["test"] for counts in summary["sites"].values()) == 2000
    assert summary["train"]["test"]["accuracy"] > 0.97
