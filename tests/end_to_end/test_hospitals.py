"""A hub and three sites on machines of their own: one plain, one behind a proxy, and one whose officer must approve."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image
from playwright.sync_api import sync_playwright

from fedcore.hub.certificates import certify
from tests.commands import COMMAND, fedcore, log_of, summary_of, wait_until
from tests.namespaces import network
from tests.needs import REPOSITORY, lacking
from tests.pictures import write_classes

HUB = "10.77.0.1"
SITES = ("plain", "proxied", "guarded")
SPEC = {
    "dataset": "pets",
    "model": {"name": "resnet18", "imageSize": 40},
    "participation": {"sites": 3},
    "train": {"rounds": 3, "localEpochs": 1, "freezeBackbone": True, "learningRate": 0.01},
    "monitor": {"probeImages": 3, "deletionSteps": 2},
    "concepts": {"segmenter": "slic", "imagesPerClass": 6, "testImagesPerClass": 0, "perClass": 2, "embedSize": 28}
    | {"named": 0, "cav": "averaged", "curated": 5},
    "privacy": {"noiseMultiplier": 0.7, "clusterNoiseMultiplier": 0.02},
}


class Consortium:
    def __init__(self, here, made):
        self.here, self.workers = here, {}
        self.machines = {name: made.machine() for name in ("hub", "proxy", *SITES)}
        hub, proxy = self.machines["hub"], self.machines["proxy"]
        hub.ip(f"addr add {HUB}/32 dev lo")
        for name in ("plain", "guarded", "proxy"):
            made.join(self.machines[name], hub, beyond=HUB)
        self.proxy_url = f"http://ward:secret@{made.join(self.machines['proxied'], proxy)}:443"

    def environment(self, name):
        """A machine's environment. Its Hugging Face cache is empty, so it has only the models that it is given."""
        theirs = {key: text for key, text in os.environ.items() if not key.lower().endswith("_proxy")}
        own = {"HF_HOME": str(self.here / name / "hf"), "HF_HUB_CACHE": str(self.here / name / "hf")}
        extra = {"hub": {"FEDCORE_MODELS": str(self.here / "models")}, "proxied": {"HTTPS_PROXY": self.proxy_url}}
        return theirs | own | extra.get(name, {})

    def at(self, name, *arguments, env=(), **options):
        command, environment = [*self.machines[name].enter, *COMMAND], self.environment(name) | dict(env)
        return fedcore(
            *arguments, command=command, cwd=self.here / name, env=environment, stdin=subprocess.DEVNULL, **options
        )

    def start(self, name, *arguments):
        options = {"log": self.here / "logs" / f"{name}.log", "cwd": self.here / name, "env": self.environment(name)}
        return self.machines[name].start(*COMMAND, *arguments, **options)

    def start_proxy(self):
        (config := self.here / "proxy.conf").write_text(
            "Port 443\nConnectPort 443\nBasicAuth ward secret\nTimeout 60\n"
        )
        self.proxy = self.machines["proxy"].start("tinyproxy", "-d", "-c", config, log=self.here / "logs/proxy.log")

    def start_site(self, name, **changes):
        if running := self.workers.get(name):
            running.terminate()
            running.wait()
        self.edited(name, "site.yaml", **changes)
        self.workers[name] = self.start(name, "site", "run", "site.yaml")

    def edited(self, name, to, **changes):
        (self.here / name / to).write_text(
            yaml.safe_dump(yaml.safe_load((self.here / name / "site.yaml").read_text()) | changes)
        )
        return to

    def submit(self, name):
        (file := self.here / "hub" / f"{name}.yaml").write_text(
            yaml.safe_dump({"metadata": {"name": name}, "spec": SPEC})
        )
        self.as_submitter("submit", file)
        wait_until(
            lambda: (
                list((self.here / "guarded/state/proposals.d").glob("*"))
                and "approved" in (self.status(name)["message"] or "")
            )
        )

    def as_submitter(self, *arguments, **options):
        """Gives a command with the submitter's login, on the machine behind the proxy."""
        return self.at("proxied", *arguments, "--hub", self.here / "hub/analysts.json", **options)

    def status(self, name):
        return json.loads(self.as_submitter("status", name, "--json").stdout)

    def audit(self, name):
        return json.loads(self.at(name, "site", "audit", "site.yaml", "--json").stdout)

    def failures(self, name, file, *more, **options):
        done = self.at(name, "site", "check", file, *more, "--json", status=1, **options)
        assert "secret" not in done.stdout
        return {row["check"]: row["message"] for row in json.loads(done.stdout) if not row["ok"]}


@pytest.fixture(scope="module")
def consortium(nats_server, tmp_path_factory):
    if not shutil.which("tinyproxy"):
        lacking("tinyproxy is not installed")
    here = tmp_path_factory.mktemp("consortium")
    for folder in ("hub", "logs"):
        (here / folder).mkdir()
    (here / "pets.yaml").write_text(yaml.safe_dump({"metadata": {"name": "pets"}, "spec": SPEC}))
    fedcore("models", "fetch", here / "pets.yaml", "--out", here / "models")
    with network() as made:
        found = Consortium(here, made)
        found.start_proxy()
        found.start("hub", "hub", "run", "store", "--address", f"{HUB}:4222", "--websocket", 443, "--coordinators", 1)
        wait_until(lambda: "The hub is up" in (here / "logs/hub.log").read_text())
        found.issued = found.at("hub", "submitter", "add", "analysts", "--websocket", "--hub", "store").stderr
        for seed, name in enumerate(SITES):
            way = ["--websocket"] if name == "proxied" else []
            found.at("hub", "site", "add", name, *way, "--out", here / name, "--hub", "store")
            write_classes(here / name / "photos", {"cat": 40, "dog": 40}, size=48, seed=seed)
            policy = {"approval": name == "guarded"}
            found.start_site(name, datasets={"pets": "photos"}, models=str(here / "models"), policy=policy)
        yield found


@pytest.fixture(scope="module")
def finished(consortium):
    """Runs the Experiment to its end, and gives the statuses and audit logs that were seen on the way."""
    consortium.submit("pets")
    wait_until(lambda: consortium.audit("plain") and consortium.audit("proxied"))
    seen = {"status": consortium.status("pets"), "audit": consortium.audit("guarded")}
    seen["shown"] = consortium.at("guarded", "site", "approve", "site.yaml", "pets", status=2).stdout
    seen["audit after a look"] = consortium.audit("guarded")
    consortium.at("guarded", "site", "approve", "site.yaml", "pets", "--yes")
    wait_until(lambda: "train.1.fit" in {one["step"] for one in log_of(consortium.here, "proxied", "computed")}, 300)
    consortium.proxy.kill()
    wait_until(lambda: log_of(consortium.here, "proxied", "cannot reach the broker"))
    seen["cut off"] = json.loads(consortium.at("hub", "status", "pets", "--json", "--hub", "store").stdout)
    consortium.start_proxy()
    wait_until(lambda: len({one["step"] for one in log_of(consortium.here, "proxied", "computed")}) > 6, 300)
    consortium.as_submitter("watch", "pets")
    consortium.as_submitter("pull", "pets", "--out", consortium.here / "pulled")
    return seen


def test_no_machine_reaches_a_model_hub_and_one_reaches_only_its_proxy(consortium):
    for name in ("hub", *SITES):
        routes = subprocess.check_output([*consortium.machines[name].enter, "cat", "/proc/net/route"], text=True)
        assert "00000000" not in [line.split()[1] for line in routes.splitlines()]
    assert "cannot be reached" in consortium.failures("proxied", "site.yaml", env={"HTTPS_PROXY": ""})["connection"]


def test_they_train_and_find_concepts_though_the_proxy_is_restarted(consortium, finished):
    summary = summary_of(consortium.here / "pulled")
    assert finished["cut off"]["state"] in ("Running", "Waiting")
    assert [record["sites"] for record in summary["train"]["rounds"]] == [sorted(SITES)] * 3
    assert {concept["class"] for concept in summary["concepts"]} == {"cat", "dog"}
    assert {site for concept in summary["concepts"] for site, count in concept["support"].items() if count} == set(
        SITES
    )
    assert not any(concept["gallery"] for concept in summary["concepts"])
    assert not list(consortium.here.glob("*/hf/**/*.safetensors"))


def test_nothing_leaves_before_the_officer_has_seen_who_asks_for_what(consortium, finished):
    assert finished["audit"] == finished["audit after a look"] == []
    assert finished["status"]["sites"]["guarded"] == "Its owner has not approved the run yet."
    assert set(finished["status"]["versions"].values()) == {f"{fedcore('--version').stdout.split()[1]}, protocol 2"}
    fingerprint = consortium.issued.split()[-1].rstrip(".")
    spent = summary_of(consortium.here / "pulled")["privacy"]["bySite"]["guarded"]["epsilon"]
    for words in [
        f"analysts, whose key has the fingerprint {fingerprint}",
        "In each of 3 rounds",
        f"at most {spent:,.2f}",
    ]:
        assert words in finished["shown"]
    assert {line["masked"] for line in consortium.audit("guarded") if line["kind"] in ("train", "clusters")} == {True}


def test_a_site_sees_its_own_pictures_and_only_those_that_it_releases_leave(consortium, finished, chromium):
    here, before, summary = consortium.here / "plain", consortium.audit("plain"), summary_of(consortium.here / "pulled")
    (kept,) = (here / "state/results.d").iterdir()
    consortium.at("plain", "site", "report", "site.yaml")
    consortium.at(
        "plain",
        "explain",
        kept,
        "photos/cat/0-0.png",
        "--out",
        "case.html",
        env={"FEDCORE_MODELS": str(consortium.here / "models")},
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.goto((here / "site-report.html").as_uri())
        concept = max(summary["concepts"], key=lambda one: one["effect"] or 0)
        assert page.locator("#concepts .tcav").first.inner_text() == f"{concept['tcav']['score']:.2f}"
        assert page.locator("#heatmaps img").count() >= 6
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        number = page.locator("#concepts article").first.locator("figcaption b").first.inner_text()
        page.goto((here / "case.html").as_uri())
        assert (page.locator(".charts img").count(), "Nothing about this input was sent" in page.content()) == (2, True)
    choice = "site", "release", "site.yaml", "pets", "--name", f"{concept['id']}=<b>fur</b>", "--picture", number
    assert "Nothing was done" in consortium.at("plain", *choice, status=2).stderr
    assert consortium.audit("plain") == before
    consortium.at("plain", *choice, "--yes")
    assert [line["kind"] for line in consortium.audit("plain")[len(before) :]] == ["thumbnails"]
    consortium.as_submitter("pull", "pets", "--out", pulled := consortium.here / "pulled again")
    ((named, (picture,)),) = [
        (one["namedAt"], one["gallery"]) for one in summary_of(pulled)["concepts"] if one["gallery"]
    ]
    assert named == {"plain": "<b>fur</b>"}
    assert np.array_equal(Image.open(pulled / picture["file"]), Image.open(kept / f"pictures/{number}.jpg"))
    assert "plain calls it “&lt;b&gt;fur" in (pulled / "report.html").read_text()


def test_a_second_run_that_would_pass_the_budget_is_refused_before_it_trains(consortium, finished):
    spent = summary_of(consortium.here / "pulled")["privacy"]["bySite"]["guarded"]["epsilon"]
    policy = {"approval": True, "epsilon": 1.2 * spent, "outsideBudget": ["evaluate", "monitor", "concepts"]}
    consortium.start_site("guarded", policy=policy)
    consortium.submit("again")
    assert "It would refuse" in consortium.at("guarded", "site", "approve", "site.yaml", "again", "--yes").stdout
    assert f"{spent:,.2f} is spent" in consortium.as_submitter("watch", "again", status=1).stderr
    for name, kinds in [("guarded", {"error"}), ("plain", {"census"})]:
        assert {line["kind"] for line in consortium.audit(name) if line["experiment"] == "again"} == kinds
    consortium.as_submitter("cancel", "again")
    consortium.as_submitter("delete", "pets")


def test_site_check_passes_and_gives_each_fault_its_own_message(consortium):
    def check(name="plain", login=(), **changes):
        (folder := here / name).joinpath("other.json").write_text(
            json.dumps(json.loads((folder / "login.json").read_text()) | dict(login))
        )
        return consortium.failures(name, consortium.edited(name, "wrong.yaml", credentials="other.json", **changes))

    here = consortium.here
    assert "through 10.77." in consortium.at("proxied", "site", "check", "site.yaml", here / "pets.yaml").stdout
    models = shutil.copytree(here / "models", here / "other models", copy_function=os.link)
    (config := models / "facebook/dinov2-small/config.json").unlink()
    config.write_text("{}")
    stranger = {"authority": certify(here / "stranger", [HUB]).authority}
    faults = [
        (check(login={"password": "wrong"})["credentials"], "The hub refused the user name or password"),
        (check("proxied", login={"password": "wrong"})["credentials"], "The hub refused the user name or password"),
        (check(login=stranger)["connection"], "certificate is not trusted"),
        (check("proxied", login=stranger)["connection"], "certificate is not trusted"),
        (check(hub=f"tls://{HUB}:4223")["connection"], "If a firewall blocks that port"),
        (check("proxied", hub=f"wss://{HUB}:4222")["connection"], "(HTTP 403). Ask its administrator to allow that"),
        (check("proxied", proxy=consortium.proxy_url.replace("ward", "x"))["connection"], "wants another login"),
        (check(datasets={"pets": "gone"})["data"], "gone does not exist"),
        (check(models=str(models))["models"], "facebook/dinov2-small/config.json does not match its digest"),
        (check(state="/proc/state")["disk"], "Cannot write in /proc/state"),
        (check(policy={"datasets": ["pest"]})["policy"], 'policy.datasets names "pest"'),
    ]
    assert [(message, words) for message, words in faults if words not in message] == []


def test_a_submitter_cannot_let_sites_in_and_can_be_revoked(consortium):
    assert "A submitter has no say" in consortium.as_submitter("site", "add", "more", status=2).stderr
    consortium.at("hub", "submitter", "revoke", "analysts", "--hub", "store")
    assert "refused the user name or password" in consortium.as_submitter("status", status=2).stderr
    assert consortium.at("hub", "submitter", "list", "--hub", "store").stdout.split() == ["Revoked", "analysts"]


def test_the_example_unit_is_one_that_systemd_accepts(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    unit = (REPOSITORY / "examples/fedcore-site.service").read_text().replace("/opt/fedcore", sys.prefix)
    (file := tmp_path / "fedcore-site.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (done.returncode, "fedcore-site" in done.stderr) == (0, False), done.stderr
