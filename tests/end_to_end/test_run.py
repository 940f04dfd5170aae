import json
import shutil

import pytest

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
    write_experiment(here, **SMALL, concepts={"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28})
    return here, fedcore(*COMMAND, cwd=here)


def test_the_run_folder_holds_what_the_manual_says(finished):
    here, done = finished
    summary = summary_of(here / "my run")
    assert (summary["format"], summary["state"], summary["classes"]) == (1, "Succeeded", [ODD_CLASS, "cat", "fox"])
    assert {site: sum(counts.values()) for site, counts in summary["sites"].items()} == {ODD_SITE: 75, "oslo": 51}
    assert [record["sites"] for record in summary["train"]["rounds"]] == [[ODD_SITE, "oslo"]] * 3
    assert [concept["id"] for concept in summary["concepts"]][2:] == ["cat/1", "cat/2", "fox/1", "fox/2"]
    assert load_experiment(here / "my run/experiment.yaml") == load_experiment(here / "experiment.yaml").for_sites(2)
    assert not (here / "my run/.work").exists()
    assert "Report: my run/report.html" in done.stdout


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
    write_experiment(here, **SMALL, seed=5)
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
        assert page.locator("#training img").count() == 1
        for number, concept in enumerate(summary["concepts"]):
            assert page.inner_text(f"#concept-{number} .tcav") == f"{concept['tcav']['score']:.2f}"
            assert page.locator(f"#concept-{number} img").count() == len(concept["gallery"]) > 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in requests if not url.startswith("data:")] == [(run / "report.html").as_uri()]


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
