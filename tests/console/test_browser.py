"""Chromium drives both consoles against a real hub with three real sites. The tests follow one run, in order.

With FEDCORE_TEST_SCREENSHOTS set to a folder, each page is saved there, wide and narrow.
"""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from fedcore import api
from fedcore.data.corrections import decisions_in
from fedcore.demo import scenes
from fedcore.site.config import SiteFile
from tests.commands import COMMAND, fedcore, wait_until
from tests.console.served import console
from tests.standing import standing_hub
from tests.web import receiving

HOSTILE = '<img src=x onerror=alert(1)>"&'
SITES = {"oslo": "site-1", HOSTILE: "site-2", "tartu": "site-3"}  # the last stamps and mislabels its cats
SPEC = {
    "dataset": "scenes",
    "model": {"name": "resnet18", "imageSize": 96},
    "train": {"rounds": 8, "batchSize": 8, "learningRate": 1e-3},
    "participation": {"sites": 3, "quorum": 2, "deadline": "60s"},
    "monitor": {"probeImages": 3},
    "shortcuts": {},
    "labelErrors": {},
    "concepts": {"segmenter": "slic", "perClass": 3, "imagesPerClass": 6, "testImagesPerClass": 0, "named": 0},
}
expect.set_options(timeout=600_000)


@pytest.fixture(scope="module")
def world(nats_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    data, workers = scenes.write_scenes(folder / "scenes"), {}
    for number in range(3):
        (data["site-3"] / f"coffee/0{number}.png").rename(data["site-3"] / f"astronaut/misfiled-{number}.png")
    with ExitStack() as stack:
        (webhook, told), (own_webhook, told_at_tartu) = (stack.enter_context(receiving()) for _ in range(2))
        options = ["--address", "localhost", "--coordinators", "1", "--webhook", webhook]
        hub = stack.enter_context(standing_hub(folder / "hub", [], *options))
        files = {site: folder / source / "site.yaml" for site, source in SITES.items()}
        for site, file in files.items():
            hub.command("site", "add", site, "--out", file.parent)
            more = {"datasets": {"scenes": str(data[SITES[site]])}} | (
                {"webhook": own_webhook} if site == "tartu" else {}
            )
            file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | more))
        for person in ("ada", "bob"):
            hub.command("submitter", "add", person, "--out", folder / f"{person}.json")

        def start(site):
            with (files[site].parent / "log").open("a") as log:
                workers[site] = psutil.Popen(
                    [*COMMAND, "site", "run", files[site]], stderr=log, stdout=subprocess.DEVNULL
                )
            hub.own.append(workers[site])

        for site in SITES:
            start(site)
        ada = api.Hub(folder / "ada.json")
        ada.submit({"metadata": {"name": "scenes", "annotations": {"description": HOSTILE}}, "spec": SPEC})
        yield SimpleNamespace(
            **{"folder": folder, "hub": hub, "files": files, "workers": workers, "start": start, "ada": ada},
            **{"told": told, "told_at_tartu": told_at_tartu, "run": ada.status("scenes")["id"], "data": data},
            console=stack.enter_context(console("console", "--hub", folder / "ada.json")),
            at_tartu=stack.enter_context(console("site", "console", files["tartu"])),
        )


@pytest.fixture
def visit(browser):
    """Opens a console's page. The test fails if any page complains, opens a dialog or asks another address."""
    troubles, pages = [], []

    def visit(served, path="/"):
        pages.append(page := browser.new_page(viewport={"width": 1200, "height": 800}))
        page.set_default_timeout(120_000)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(("data:", served.origin)) or troubles.append(sent.url))
        page.goto(f"{served.origin}{path}?token={served.token}")
        return page

    yield visit
    for page in pages:
        page.close()
    assert troubles == []


def look_at(page, name):
    """The page must fit a phone, and hold no markup of a user's."""
    for width in (375, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("FEDCORE_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
    assert not page.locator("img[src=x]").count()
    assert "token" not in page.url


def press(page, name):
    """Reaches a button or a link by the Tab key alone, and presses Enter on it."""
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.innerText") == name:
            return page.keyboard.press("Enter")
    pytest.fail(f"The keyboard does not reach {name}")


def events_told(received):
    return [(one["event"], one["name"]) for one in received]


def test_a_run_says_whose_approval_it_awaits_and_an_officer_gives_it_by_keyboard(world, visit):
    look_at(page := visit(world.console), "runs")
    press(page, "scenes")
    expect(page.locator("#awaited .state")).to_have_text(["Undecided"] * 3)
    expect(page.locator("#awaited")).to_contain_text(HOSTILE)
    look_at(page, "run-waiting")
    wait_until(lambda: world.told_at_tartu and {site for one in world.told for site in one["sites"]} == set(SITES))
    assert set(events_told(world.told)) == set(events_told(world.told_at_tartu)) == {("approval", "scenes")}
    assert not any("<" in one["text"] for one in world.told)

    look_at(own := visit(world.at_tartu), "site-runs")
    press(own, "scenes")
    expect(own.locator(".terms")).to_contain_text(
        re.compile(f"ada, whose key.*{re.escape(HOSTILE)}.*In each of 8 rounds")
    )
    look_at(own, "site-proposal")
    press(own, "Approve")
    expect(own.locator("h1 .state")).to_have_text("Approved")
    expect(page.locator("#awaited .state")).to_have_text(["Undecided"] * 2)
    for site in list(SITES)[:2]:
        fedcore("site", "approve", world.files[site], "scenes", "--yes")


def test_rounds_show_as_they_close_and_a_killed_site_is_missed_until_it_returns(world, visit):
    page = visit(world.console, f"/runs/{world.run}")
    expect(page.locator("#rounds")).to_be_visible()
    expect(page.locator("#curves .key li")).to_have_text([*sorted(SITES), "All sites"])
    world.workers["oslo"].kill()
    expect(page.locator("#awaited li", has_text="oslo").locator(".state")).to_have_text("Away")
    look_at(page, "run-site-away")
    expect(page.locator("#timeline .why")).to_contain_text("It was last seen")
    world.start("oslo")

    page.locator("#steer").click()
    expect(page.locator("h1 .state")).to_have_text("Suspended")
    assert world.ada.status("scenes")["state"] == "Suspended"
    wait_until(
        lambda: all(
            row["state"] == "Connected" for row in json.loads(world.hub.command("site", "list", "--json").stdout)
        )
    )
    press(page, "Resume")
    expect(page.locator("h2", has_text="Findings so far")).to_be_visible()
    rounds = [one for one in world.ada.events("scenes") if one["kind"] == "round"]
    assert [one["round"] for one in rounds] == list(range(1, 9))
    assert any("oslo" in one["missing"] for one in rounds)
    assert "oslo" in rounds[-1]["counted"]


def test_another_submitter_can_neither_read_nor_change_it(world):
    pages = [f"/runs/{world.run}{part}" for part in ("", "/concepts", "/report", "/cancel")]

    def reads_and_steers(served, **headers):
        is_listed = "scenes" in served.ask(**headers).text
        can_read = served.ask(pages[0], **headers).status == 200
        assert is_listed == can_read
        assert can_read or {served.ask(path, **headers).status for path in pages} == {404}
        return can_read, served.ask(f"{pages[0]}/state", {"state": "run"}, **headers).status == 303

    signing_in = ["--user-header", "X-User", "--administrator", "root"]
    with (
        console("console", "--hub", world.folder / "bob.json") as own,
        console("console", "--hub", world.hub.folder, *signing_in) as shared,
    ):
        assert shared.ask().status == 401
        assert reads_and_steers(shared, X_User="root") == reads_and_steers(shared, X_User="ada") == (True, True)
        assert reads_and_steers(own) == reads_and_steers(shared, X_User="bob") == (False, False)
        assert reads_and_steers(shared, X_User="nobody") == (False, False)
        world.hub.command("share", "scenes", "bob", "--read-only")
        assert reads_and_steers(own) == reads_and_steers(shared, X_User="bob") == (True, False)
        world.hub.command("unshare", "scenes", "bob")
        assert reads_and_steers(own) == reads_and_steers(shared, X_User="bob") == (False, False)


def test_clinicians_name_a_concept_judge_the_shortcut_correct_a_label_and_have_an_image_explained(world, visit):
    page = visit(world.at_tartu)
    page.locator(f"#results-{world.run}").click(timeout=900_000)
    look_at(page, "site-figures")

    page.get_by_role("link", name="Concepts").click()
    concept = page.locator("form.concept", has=page.get_by_role("checkbox")).first
    concept.get_by_role("checkbox").first.check()
    concept.get_by_label("Your name for it").fill(HOSTILE)
    page.keyboard.press("Enter")
    expect(page.locator(".done")).to_have_text(f"Sent as “{HOSTILE}”")
    look_at(page, "site-concepts")

    page.get_by_role("link", name="Shortcuts").click()
    page.get_by_role("button", name="An artefact").first.click()
    expect(page.locator(".done")).to_have_text("Sent: an artefact")
    look_at(page, "site-shortcuts")

    page.get_by_role("link", name="Labels").click()
    suggested = page.locator("#doubt-1 b").nth(1).inner_text()
    press(page, f"Make it {suggested}")
    expect(page.locator("#doubt-1 .done")).to_have_text(f"Corrected to {suggested}")
    corrections = SiteFile.load(world.files["tartu"]).settings().corrections_file("scenes")
    assert [one.text for one in decisions_in([corrections]).values()] == [suggested]
    look_at(page, "site-labels")

    page.get_by_role("link", name="Explain").click()
    image = {
        "name": f"{HOSTILE}.png",
        "mimeType": "image/png",
        "buffer": (world.data["site-1"] / "coffee/00.png").read_bytes(),
    }
    page.locator("#file").set_input_files(image)
    page.get_by_role("button", name="Explain", exact=True).click()
    expect(page.locator(".case h2")).to_contain_text("coffee, with")
    expect(page.get_by_alt_text("Its heatmap")).to_be_visible()
    look_at(page, "site-explain")

    page.get_by_role("link", name="What has left").click()
    expect(page.get_by_label("Totals")).to_contain_text(re.compile("train\\s*masked.*thumbnails.*names", re.DOTALL))
    look_at(page, "site-audit")


def test_a_site_console_refuses_what_is_not_its_to_do(world):
    results, audit = f"/results/{world.run}", world.files["tartu"].parent / "state/audit.jsonl"
    before = audit.read_bytes()
    for path, form, words in [
        (f"{results}/labels", {"number": "9999", "decision": "keep"}, "none has the number"),
        (f"{results}/labels", {"number": "1", "decision": "correct", "class": "unicorn"}, "unicorn"),
        (f"{results}/shortcuts", {"about": "s99", "verdict": "real"}, "no cue"),
        (f"{results}/concepts", {"about": "none/1", "name": "x"}, "concept of the run"),
        (f"{results}/explain", {"file": "/etc/passwd"}, "Choose a file"),
    ]:
        answer = world.at_tartu.ask(path, form)
        assert (answer.status, words in answer.text) == (400, True)
        assert world.at_tartu.ask(path, form, with_token=False).status == 401
    with console(
        "site", "console", world.files["tartu"], "--user-header", "X-User", "--administrator", "olga"
    ) as shared:
        assert shared.ask(f"/runs/{world.run}", {"decision": "refuse"}, X_User="carl").status == 403
        assert shared.ask(f"{results}/concepts", {"about": "cat/1", "picture": "1"}, X_User="carl").status == 403
        assert shared.ask(f"/runs/{world.run}", {"decision": "approve"}, X_User="olga").status == 303
    assert "Approved by olga" in fedcore("site", "approve", world.files["tartu"]).stdout
    assert audit.read_bytes() == before


def test_the_submitter_explores_the_concepts_and_reads_what_the_site_released(world, visit):
    page = visit(world.console, f"/runs/{world.run}")
    expect(page.locator("h1 .state")).to_have_text("Succeeded")
    expect(page.locator(".findings")).to_contain_text("shortcut")
    look_at(page, "run-finished")
    page.get_by_role("link", name="Concepts").click()
    expect(page.locator("main")).to_contain_text(f"tartu calls it “{HOSTILE}”")
    assert page.locator("article.concept img").count() == 1  # the one that was released
    look_at(page, "concepts")
    page.get_by_label("Class").select_option("coffee")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("article.concept h4")).to_have_text([re.compile("coffee/")] * 3)
    page.get_by_role("link", name="Report").click()
    expect(page.locator(".judged")).to_contain_text("tartu takes it for an artefact")
    assert ("succeeded", "scenes") in events_told(world.told)


def test_two_runs_stand_side_by_side_and_one_is_cancelled(world, visit):
    world.ada.submit({"metadata": {"name": "slower"}, "spec": SPEC | {"train": SPEC["train"] | {"learningRate": 1e-4}}})
    page = visit(world.console)
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row", name="train.learningRate")).to_contain_text(re.compile(r"0\.001\s*0\.0001"))
    look_at(page, "compare")
    page.get_by_role("link", name="slower").click()
    press(page, "Cancel…")
    expect(page.locator("h1")).to_have_text("Cancel slower?")
    look_at(page, "cancel")
    press(page, "Cancel the run")
    expect(page.locator("h1 .state")).to_have_text("Cancelled")
    wait_until(lambda: ("cancelled", "slower") in events_told(world.told))


def test_both_consoles_say_when_the_hub_is_away_and_carry_on_when_it_is_back(world, visit):
    pages = [visit(world.console, f"/runs/{world.run}"), visit(world.at_tartu)]
    (broker := world.hub.broker()).send_signal(signal.SIGSTOP)
    try:
        for page, name in zip(pages, ("run-hub-away", "site-hub-away"), strict=True):
            page.bring_to_front()
            expect(page.locator("#trouble")).to_contain_text("The hub is away")
            expect(page.locator("main")).to_contain_text("scenes")
            look_at(page, name)
    finally:
        broker.kill()  # and the launcher starts another
    for page in pages:
        page.bring_to_front()
        expect(page.locator("#trouble")).to_be_empty()
    expect(pages[0].locator("#rounds")).to_have_text("8 rounds")
