"""The releases of docs/how-to/deploy-on-kubernetes.md, installed by that page's own commands."""

import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import yaml

from tests.cluster import images
from tests.commands import summary_of
from tests.needs import REPOSITORY
from tests.pictures import write_classes


class Consortium:
    def __init__(self, folder):
        self.folder, self.tag = folder, f"test-{time.time_ns()}"

    def shell(self, script):
        """What it printed. What it left in the background is ended."""
        given = {"REGISTRY": images.REGISTRY, "TAG": self.tag, "FEDCORE_HUB": str(self.folder / "hub.json")}
        with (self.folder / "printed").open("w+") as printed:
            command, environment = ["bash", "-euo", "pipefail", "-c", script], os.environ | given
            shell = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=printed, process_group=0)
            try:
                status = shell.wait(3600)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
        print(f"$ {script}", output := (self.folder / "printed").read_text(), sep="\n")
        assert status == 0
        return output.strip()

    def kubectl(self, arguments):
        return self.shell(f"kubectl -n fedcore {arguments}")

    def at_the_hub(self, script):
        forward = "kubectl -n fedcore port-forward service/hub-nats 4222 >/dev/null &"
        ready = "kubectl -n fedcore rollout status statefulset/hub-nats >&2"
        answers = "for _ in $(seq 30); do fedcore status >&2 && break; sleep 1; done"
        return self.shell(f"{ready}\n{forward}\n{answers}\n{script}")

    def collect(self, name, out):
        """Its summary. The Experiment is deleted, so that its name is free."""
        self.at_the_hub(f"fedcore pull {name} --out runs/{out}")
        self.kubectl(f"delete experiment/{name} --timeout=5m")
        return summary_of(self.folder / "runs" / out)


def page_commands():
    page = (REPOSITORY / "docs/how-to/deploy-on-kubernetes.md").read_text()
    section = page.split("## From nothing")[1].split("\n## ")[0]
    return "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))


@contextmanager
def own_namespace(consortium):
    assert not consortium.shell("kubectl get namespace fedcore --ignore-not-found"), "that namespace is someone else's"
    try:
        yield
    finally:
        consortium.shell("kubectl -n fedcore get pods,experiments,events -o wide || true")
        if images.NAMED_REGISTRY:
            consortium.shell("kubectl -n fedcore delete experiments --all --timeout=5m || true")
            consortium.shell("kubectl delete namespace fedcore --ignore-not-found")
            policies = "validatingadmissionpolicy,validatingadmissionpolicybinding"
            consortium.shell(f"kubectl delete {policies} known-fields.hub.fedcore.fedcore.dev --ignore-not-found")


@pytest.fixture(scope="session")
def consortium(tmp_path_factory):
    if "FEDCORE_TEST_EMBEDDER" not in os.environ:  # or kubectl would use whichever cluster is the user's own
        pytest.fail('Start these tests with "make test-cluster".')
    made = Consortium(folder := tmp_path_factory.mktemp("reader"))
    for name in ("helm", "k8s"):
        (folder / name).symlink_to(REPOSITORY / name)
    for seed, site in enumerate(("oslo", "tartu")):
        write_classes(folder / "photos" / site, {"cat": 40, "dog": 40}, seed=seed)
    images.provide(made.tag)
    if not images.NAMED_REGISTRY:
        images.stand_in_for(yaml.safe_load((REPOSITORY / "helm/fedcore-hub/values.yaml").read_text())["nats"]["image"])
    with own_namespace(made):
        made.printed = made.shell(page_commands())
        yield made
