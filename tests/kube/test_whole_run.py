"""Real processes throughout: the operator's program, a standing hub, and kubectl."""

import json

from fedcore.hub.config import OperatorSettings, login_for
from tests.pictures import write_classes
from tests.standing import standing_hub

SPEC = {"model": {"name": "small_cnn"}, "participation": {"sites": 2}, "train": {"rounds": 3}}


def test_an_applied_experiment_outlasts_the_operator_and_the_api_server(kube, nats_server, tmp_path):
    sites = [(site, write_classes(tmp_path / site / "pets", {"cat": 12, "dog": 12})) for site in ("oslo", "tartu")]
    with standing_hub(tmp_path / "hub", sites, "--no-workers", "--coordinators", 1) as hub:
        login, kubeconfig = login_for(str(hub.folder)), kube.kubeconfig("operator")
        OperatorSettings(login=login, namespace=kube.namespace, kubeconfig=kubeconfig).write(hub.folder / "own.json")
        first = hub.start("operator", "own.json")
        kube.apply("pets", **SPEC)
        run = kube.wait_for("phase", "Waiting", "pets")["run"]
        first.kill()
        second = hub.start("operator", "own.json")
        kube.apply("pets", **SPEC, suspend=True)
        kube.wait_for("phase", "Suspended", "pets")

        kube.kill()
        kube.start()
        kube.apply("pets", **SPEC)
        for site, _ in sites:
            hub.start("worker", f"sites/{site}.json")
        kube.kubectl("wait", "experiment/pets", "--for=condition=Succeeded", "--timeout=240s")

        last = hub.pull("pets")["train"]["rounds"][-1]["val"]["macroF1"]
        heading, row = (line.split() for line in kube.kubectl("get", "experiments").stdout.splitlines())
        assert heading == ["NAME", "PHASE", "ROUND", "SITES", "MACRO-F1", "AGE"]
        assert (row[:4], float(row[4])) == (["pets", "Succeeded", "3", "2"], round(last, 3))
        assert hub.status("pets")["id"] == run
        assert [event["reason"] for event in kube.events()].count("Submitted") == 1

        kube.kubectl("delete", "experiment/pets")
        assert json.loads(hub.command("status", "--json").stdout) == []
        assert second.poll() is None
    lines = (hub.folder / "logs/operator-own.log").read_text().splitlines()
    assert {json.loads(line)["level"] for line in lines} == {"info", "warning"}
