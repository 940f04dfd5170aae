"""One run whose sites and classes have hostile names, seen while it goes, in a browser, and as CSV."""

import csv
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from fedcore.runs.folder import rebuild_report, write_summary
from fedcore.runs.integrity import write_private_digests
from tests.commands import SMALL, fedcore, log_of, started, summary_of, wait_until, write_experiment
from tests.pictures import write_classes

ODD = ["../x", "<script>alert(1)</script>", "=1+1", "a.b>*"]
SITES = ODD


@pytest.fixture(scope="module")
def made(nats_server, tmp_path_factory):
    """The folder, and the report as it was in mid-run."""
    here = tmp_path_factory.mktemp("report") / "here"
    for seed in range(len(SITES)):
        folder = write_classes(here / f"data-{seed}", {f"{n}": 16 for n in range(len(ODD))}, seed=seed)
        names = [name.upper() if seed == 3 else name for name in ODD]
        rows = [(f"{n}/{file.name}", name) for n, name in enumerate(names) for file in (folder / f"{n}").iterdir()]
        with (folder / "labels.csv").open("w", newline="") as sink:
            csv.writer(sink).writerows([("file", "label"), *rows])
    concepts = {"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28, "named": 0}
    write_experiment(here, **SMALL, monitor={"probeImages": 4}, concepts=concepts, provenance={"sampleSize": 1})
    sites = [f"--site={site}={here}/data-{seed}/labels.csv" for seed, site in enumerate(SITES)]
    command = started("run", here / "experiment.yaml", *sites, "--out", run := here / "run")
    try:
        wait_until(lambda: any(one["step"].startswith("train.2.") for one in log_of(run, "worker", "computed")), 300)
        worker = next(child for child in command.children() if "fedcore_services.worker.main" in child.cmdline())
        worker.suspend()
        fedcore("report", run)
        shutil.copy(run / "report.html", here / "so-far.html")
        assert not (run / "summary.json").exists()
        worker.resume()
        assert command.wait(600) == 0, command.stderr.read()
    finally:
        if command.poll() is None:
            command.kill()
    return run, here / "so-far.html"


@pytest.fixture
def visit(browser):
    """Opens a page with the network off. The test fails if any page complains, asks for more, or opens a dialog."""
    troubles = []

    def visit(path, width=1200):
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        own = ("data:", path.as_uri(), f"{path.parent.as_uri()}/private/")
        page.on("request", lambda sent: sent.url.startswith(own) or troubles.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield visit
    assert troubles == []


def test_names_stay_text_in_the_page_and_make_no_path(made, visit):
    run, summary, page = made[0], summary_of(made[0]), visit(made[0] / "report.html")
    assert (summary["classes"], list(summary["sites"])) == (ODD, sorted(SITES))
    assert all(len(counts) == 4 and all(counts.values()) for counts in summary["labels"].values())
    assert page.locator("#concepts h3").all_inner_texts() == ODD
    assert page.locator("#labels td:first-child").all_inner_texts() == sorted(SITES)
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.alt)")
    assert all(re.fullmatch(r"[\w.%~-]+", path.name) and path.name != "x" for path in run.parent.parent.rglob("*"))


def test_it_opens_with_findings_whose_links_all_lead_somewhere(made, visit):
    page, test = visit(made[0] / "report.html"), summary_of(made[0])["test"]
    sections = page.evaluate("[...document.querySelectorAll('section')].map(section => section.id)")
    order = [
        "findings",
        "performance",
        "monitor",
        "dictionary",
        "provenance",
        "participation",
        "privacy",
        "reproducing",
    ]
    assert [name for name in sections if name in order] == order
    assert f"gets {test['accuracy']:.1%} of {test['images']} test images right" in page.inner_text("#findings")
    assert page.locator("#findings li").count() == page.locator("#findings li a").count() > 1
    assert page.evaluate("[...document.querySelectorAll('a[href^=\"#\"]')].every(a => document.querySelector(a.hash))")


def test_it_says_how_to_reproduce_the_run(made, visit):
    text = visit(made[0] / "report.html").inner_text("#reproducing")
    assert "private/fingerprints.json" in text
    assert fedcore("--version").stdout.strip() in text
    assert "--site '<script>alert(1)</script>=PATH'" in text
    assert "facebook/dinov2-small" in text
    assert str(made[0].parent) not in (made[0] / "report.html").read_text()


def test_tables_download_as_csv_in_which_no_name_is_a_formula(made, visit):
    run, page = made[0], visit(made[0] / "report.html")
    for link in page.locator("a.download").all():
        with page.expect_download() as waiting:
            link.click()
        assert waiting.value.path().read_bytes() == (run / "tables" / waiting.value.suggested_filename).read_bytes()
    tables = {
        path.stem: list(csv.reader(io.StringIO(path.read_text("utf-8-sig")), quoting=csv.QUOTE_NONNUMERIC))
        for path in (run / "tables").iterdir()
    }
    assert {"performance", "classes", "confusion", "rounds", "monitor", "concepts", "sites"} <= tables.keys()
    assert not [cell for rows in tables.values() for row in rows for cell in row if str(cell)[:1] in ("=", "+", "@")]
    names, *counts = zip(*tables["confusion"][1:], strict=True)
    assert (names[2], np.transpose(counts).tolist()) == ("'=1+1", summary_of(run)["test"]["confusion"])


@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (680, "print")])
def test_it_fits_a_phone_and_paper_with_legible_charts(made, visit, width, media):
    (page := visit(made[0] / "report.html", width)).emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    scales = page.evaluate("[...document.querySelectorAll('.charts img')].map(i => i.width / i.naturalWidth)")
    assert min(scales) > 0.6  # so that 10 points stay 6


def test_it_can_be_built_while_the_run_is_going(made, visit):
    page, first = visit(made[1]), summary_of(made[0])["train"]["rounds"]
    assert "This run has not finished" in page.inner_text("#so-far")
    best = int(re.search(r"so far, round (\d)", findings := page.inner_text("#findings"))[1])
    assert f"gets {first[best - 1]['val']['accuracy']:.1%} of the validation images" in findings
    assert page.locator("#training img").count() == 2
    assert visit(made[0] / "report.html").locator("#so-far").count() == 0


def test_ten_classes_of_many_concepts_stay_under_15_mb(made, visit, tmp_path):
    run, summary, random = shutil.copytree(made[0], tmp_path / "run"), summary_of(made[0]), np.random.default_rng(0)
    for rank in range(10):  # noise is the worst that a thumbnail can be
        Image.fromarray(random.integers(0, 256, (112, 112, 3), np.uint8)).save(run / f"private/galleries/0-{rank}.jpg")
    gallery, classes = (
        [{"site": "a", "file": f"private/galleries/0-{rank}.jpg"} for rank in range(10)],
        list("abcdefghij"),
    )
    many = [{"id": f"{name}/{n}", "class": name, "gallery": gallery} for name in classes for n in range(30)]
    summary |= {"classes": classes, "concepts": [summary["concepts"][0] | one for one in many], "shortcuts": []}
    write_private_digests(run, summary, [*run.glob("private/*/*.jpg"), run / "private/fingerprints.json"])
    write_summary(summary | {"labels": None, "test": None, "confounding": None, "dictionary": None}, run)
    page = rebuild_report(run, with_pictures=True)
    assert 14e6 < page.stat().st_size < 15e6
    assert visit(page).locator("#concepts article:has(img)").count() == 300


def test_a_stopped_run_has_no_report_and_says_how_to_go_on(made, tmp_path):
    run = shutil.copytree(made[0], tmp_path / "run")
    (run / "summary.json").unlink()
    (run / "private/.work").mkdir()
    (run / "private/.work/coordinator.json").touch()
    assert "is stopped. Give the command that began it again" in fedcore("report", run, status=2).stderr
