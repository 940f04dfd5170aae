"""A run folder without private/, or its report alone, holds nothing of a patient."""

import base64
import json
import re
import shutil
import stat

import pytest
from playwright.sync_api import sync_playwright
from safetensors.numpy import load_file

from fedcore import api
from fedcore.analyses.census.section import without_details
from fedcore.bus.messages import Assignment
from fedcore.core.errors import DataError
from fedcore.core.files import cache_folder, file_digest
from fedcore.data.scanning import scan
from fedcore.site.egress import Egress
from fedcore.site.policy import SIMULATION_POLICY
from tests.commands import fedcore, summary_of
from tests.run_folder.conftest import PATIENT


def contents_of(folder):
    """Every file's bytes, and whatever is inside them as base64, however deep."""
    waiting = [(path, path.read_bytes()) for path in folder.rglob("*") if path.is_file()]
    while waiting:
        yield (found := waiting.pop())
        encoded = re.findall(rb"base64,\s*([A-Za-z0-9+/=]+)", found[1])
        waiting += [(found[0], base64.b64decode(part)) for part in encoded]


def leaks_in(folder, made):
    private = made.finished / "private"
    updates = [row for path in private.glob("provenance/*") for row in load_file(path)["bySite"]]
    personal = [array for array in load_file(private / "personal.safetensors").values() if array.size > 16]
    secrets = {
        "pixels": [b"\xff\xd8\xff\xe0\0\x10JFIF", b"\x89PNG\r\n"],
        "names": [PATIENT.encode(), b"ward-", str(made.here).encode()],
        "updates": [row[abs(row).argmax() :][:8].tobytes() for row in updates],
        "personal layers": [array.tobytes()[:64] for array in personal],
        "fingerprints": [scan(made.here / f"ward-{site}").fingerprint().encode() for site in "ab"],
        "pictures' digests": [file_digest(path).encode() for path in private.rglob("*.jpg")],
    }
    contents = list(contents_of(folder))
    return {kind for kind, parts in secrets.items() if any(part in found for part in parts for _, found in contents)}


def without_private(run, copy):
    return shutil.copytree(run, copy, ignore=shutil.ignore_patterns("private"))


@pytest.mark.parametrize("which", ["finished", "stopped"])
def test_all_that_is_a_patients_lies_under_private(made, tmp_path, which):
    run = getattr(made, which)
    assert leaks_in(without_private(run, tmp_path / "copy"), made) == set()
    assert len(leaks_in(made.finished / "private", made)) == 6  # so the search can find each kind
    assert stat.S_IMODE((run / "private").stat().st_mode) == 0o700
    assert stat.S_IMODE((cache_folder() / "segments").stat().st_mode) == 0o700


def test_a_copy_without_private_predicts_and_reports_and_says_what_else_is_missing(made, photo, tmp_path):
    opened = api.Run(copy := without_private(made.finished, tmp_path / "copy"))
    assert opened.predict(photo) == api.Run(made.finished).predict(photo)
    with pytest.warns(match="Leaving out the sites that taught it"):
        assert opened.explain(photo, concepts=False)[0].heatmap
    fedcore("report", copy)
    assert (copy / "report.html").read_bytes() == (made.finished / "report.html").read_bytes()
    for refused in (lambda: opened.trace(photo), lambda: opened.predict(photo, site="a")):
        with pytest.raises(api.InputError, match=r"safetensors is not there: this copy of the run has no private/"):
            refused()
    for command in (["report", copy, "--with-pictures"], ["undo", copy, "--site", "a", "--out", tmp_path / "undone"]):
        assert "has no private/ folder" in fedcore(*command, status=2).stderr
    fedcore("concepts", "rename", copy, "cat/1", "fur")
    assert not (copy / "private").exists()


def test_the_pictures_show_in_place_and_with_pictures_and_a_mailed_page_has_no_broken_image(
    made, run, tmp_path, chromium
):
    safe = (run / "report.html").read_bytes()
    whole = run / "private/report-with-pictures.html"
    assert fedcore("report", run, "--with-pictures").stdout.strip() == str(whole)
    assert ((run / "report.html").read_bytes(), stat.S_IMODE(whole.stat().st_mode)) == (safe, 0o600)
    (tmp_path / "mail").mkdir()
    mailed, mailed_whole = (shutil.copy(page, tmp_path / "mail") for page in (run / "report.html", whole))
    assert leaks_in(tmp_path / "mail", made) == {"pixels", "fingerprints"}
    shown = """[...document.images].filter(image => image.checkVisibility() && !image.src.startsWith("data:image/svg"))
        .map(image => image.naturalWidth > 0)"""
    with sync_playwright() as playwright:
        page, seen = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        for path in (run / "report.html", mailed_whole, mailed):
            page.goto(f"file://{path}")
            seen.append((page.evaluate(shown), page.is_visible("#no-pictures")))
    assert seen[0] == seen[1] == ([True] * len(seen[0][0]), False)
    assert len(seen[0][0]) >= len(list(run.glob("private/*/*.jpg"))) > 20
    assert seen[2] == ([], True)


def test_explain_never_writes_pictures_into_the_safe_part_by_default(made, run, photo, tmp_path):
    (row,) = json.loads(fedcore("explain", ".", photo, "--no-concepts", "--json", cwd=run).stdout)
    assert stat.S_IMODE((run / row["heatmap"]).stat().st_mode) == 0o600
    assert leaks_in(without_private(run, tmp_path / "copy"), made) == set()


def test_the_fingerprints_are_kept_for_the_runs_owner(made):
    kept = json.loads((made.finished / "private/fingerprints.json").read_text())["data"]
    assert kept == {site: scan(made.here / f"ward-{site}").fingerprint() for site in "ab"}
    assert summary_of(made.finished)["reproduction"]["data"] == {}


@pytest.mark.parametrize(
    "error", [DataError(f"scans/{PATIENT}.png has changed."), KeyError(f"{PATIENT}.png"), OSError(5, "I/O", PATIENT)]
)
def test_a_sites_error_is_passed_on_without_the_file_that_it_names(tmp_path, error):
    assignment = Assignment.model_construct(run="run", step="step", dataset="data", task="Train")
    assert PATIENT in (reason := Egress(SIMULATION_POLICY, tmp_path).failure(assignment, error).message)
    assert PATIENT not in without_details(reason)


def test_only_reasons_that_quote_something_are_cut():
    assert PATIENT not in without_details(f"/srv/scans/{PATIENT}.png has changed or gone since the run began.")
    for reason in ("Its policy does not allow timm/resnet18.a1_in1k.", "It cannot reach https://hub.example/a/b."):
        assert without_details(reason) == reason
