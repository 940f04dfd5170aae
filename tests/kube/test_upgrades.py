"""What the charts keep, grow and refuse when they are upgraded or rendered again. The tests run the Jobs' commands."""

import json
import subprocess
import sys

import pytest
import yaml

from fedcore.hub.config import login_for
from tests.kube.test_charts import A_SITE, BY_443, HUB, SITE, WITH_CLUSTER, decoded, rendered
from tests.needs import REPOSITORY

RELEASE = "41dac5c"
SECRETS = ["authority", "login", "tls", "web"]


def secrets_of(kube):
    return {name: decoded(kube.read(f"secret/one-{name}")) for name in SECRETS}


def helm(kube, verb, chart, values, *options, succeeds=True):
    own = ["--skip-crds"] if verb == "install" else []
    return kube.helm(verb, "one", chart, "-f-", *own, *options, text=json.dumps(values), succeeds=succeeds)


def run_job(kube, objects, component):
    """Its container's command, with no rights but those of its Role."""
    name = f"one-{component}"
    rights = [objects[kind, name] for kind in ("ServiceAccount", "Role", "RoleBinding")]
    kube.kubectl("apply", "-f-", text=yaml.safe_dump_all(rights))
    config = yaml.safe_load(kube.kubeconfig("admin").read_text())
    config["users"][0]["user"]["token"] = kube.kubectl("create", "token", name).stdout.strip()
    kube.kubeconfig("job").write_text(yaml.safe_dump(config))
    (job,) = [one for (kind, found), one in objects.items() if kind == "Job" and found.startswith(name)]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    command = [sys.executable, *container["command"][1:], *container["args"], "--kubeconfig", kube.kubeconfig("job")]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_an_upgrade_keeps_the_hubs_credentials(kube, tmp_path):
    assert "port-forward" in helm(kube, "install", HUB, BY_443).stdout
    first = secrets_of(kube)
    helm(kube, "upgrade", HUB, BY_443)
    assert secrets_of(kube) == first

    helm(kube, "upgrade", HUB, BY_443 | {"access": {"host": "hub.example.org"}})
    moved = secrets_of(kube)
    assert [name for name in SECRETS if moved[name] != first[name]] == ["login", "tls"]
    assert moved["login"]["login.json"] == first["login"]["login.json"]
    assert moved["tls"]["ca.crt"] == first["tls"]["ca.crt"]
    (tmp_path / "hub.json").write_text(moved["login"]["hub"])
    assert login_for(str(tmp_path / "hub.json")).url == "tls://hub.example.org:4222"


def test_a_render_without_a_cluster_is_always_the_same_and_its_job_makes_the_credentials_once(kube, tmp_path):
    objects = rendered(kube, HUB, BY_443)
    assert objects == rendered(kube, HUB, BY_443)
    assert "Secret" not in {kind for kind, _ in objects}
    assert run_job(kube, objects, "credentials").stderr == ""
    first = secrets_of(kube)

    values = BY_443 | {"access": {"host": "192.0.2.7"}}
    assert run_job(kube, rendered(kube, HUB, values), "credentials").stderr == ""
    moved = secrets_of(kube)
    assert [name for name in SECRETS if moved[name] != first[name]] == ["login", "tls"]
    for name, text in moved["tls"].items():
        (tmp_path / name).write_text(text)
    for check in (["-verify_ip", "192.0.2.7"], ["-purpose", "sslclient"]):
        verify = ["openssl", "verify", "-x509_strict", "-CAfile", "ca.crt", *check, "tls.crt"]
        subprocess.run(verify, cwd=tmp_path, check=True)

    by_helm = rendered(kube, HUB, values, WITH_CLUSTER, "--take-ownership")  # it finds them, and has nothing to change
    assert decoded(by_helm["Secret", "one-tls"]) == moved["tls"]
    for name, text in decoded(by_helm["Secret", "one-login"]).items():
        assert json.loads(text) == json.loads(moved["login"][name])


def test_the_store_grows_by_an_upgrade(kube):
    helm(kube, "install", HUB, {})
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "example.org/disks"}
    kube.kubectl("create", "-f-", text=json.dumps(kind | {"metadata": {"name": kube.namespace}}))
    kube.create_claim(claim := "store-one-nats-0", storageClassName=kube.namespace)
    kube.kubectl("patch", "pvc", claim, "--subresource=status", "-p", '{"status": {"phase": "Bound"}}')

    objects = rendered(kube, HUB, larger := {"nats": {"gigabytes": 1000}}, WITH_CLUSTER)
    assert "pre-upgrade" in objects["Job", "one-grow"]["metadata"]["annotations"]["helm.sh/hook"]
    refused = run_job(kube, objects, "grow")
    assert (refused.returncode, "needs allowVolumeExpansion" in refused.stderr) == (1, True)
    kube.kubectl("patch", "storageclass", kube.namespace, "-p", '{"allowVolumeExpansion": true}')
    assert run_job(kube, objects, "grow").stderr == ""
    assert kube.read(f"pvc/{claim}")["spec"]["resources"]["requests"]["storage"] == "1T"

    helm(kube, "upgrade", HUB, larger)  # with no Job left to wait for
    assert f"max_file_store: {900 * 10**9}\n" in kube.read("configmap/one-settings")["data"]["nats.conf"]
    assert "at least 1000" in helm(kube, "upgrade", HUB, {"nats": {"gigabytes": 100}}, succeeds=False).stderr


def test_what_cannot_change_is_refused_before_anything_has(kube):
    helm(kube, "install", HUB, {})
    before = kube.read("configmap/one-settings")
    for nats, words in [({"replicas": 3}, "must stay 1"), ({"storageClass": "fast", "gigabytes": 60}, "must stay")]:
        assert words in helm(kube, "upgrade", HUB, {"nats": nats}, succeeds=False).stderr
    assert kube.read("configmap/one-settings") == before

    kube.helm("uninstall", "one")
    helm(kube, "install", SITE, A_SITE | {"datasets": {}})
    for cache, words in [({"gigabytes": 10}, "cannot shrink"), ({"accessMode": "ReadWriteMany"}, "cannot change")]:
        assert words in helm(kube, "upgrade", SITE, A_SITE | {"datasets": {}, "cache": cache}, succeeds=False).stderr


@pytest.fixture
def released(tmp_path):
    charts = subprocess.run(["git", "archive", RELEASE, "helm"], cwd=REPOSITORY, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], input=charts.stdout, cwd=tmp_path, check=True)
    return tmp_path / "helm"


def test_a_hub_of_the_first_release_keeps_its_credentials_and_gets_a_supported_broker(kube, released):
    helm(kube, "install", released / HUB.name, {"ingress": {"host": "hub.example.org"}})
    first = secrets_of(kube)
    assert "--reset-then-reuse-values" in helm(kube, "upgrade", HUB, {}, "--reuse-values", succeeds=False).stderr
    helm(kube, "upgrade", HUB, {"nats": {"gigabytes": 100}}, "--reset-then-reuse-values")
    assert secrets_of(kube) | {"web": None} == first | {"web": None}
    assert "nats:2.15" in json.dumps(kube.read("statefulset/one-nats")["spec"])


def test_a_site_of_the_first_release_asks_for_approval_once_upgraded(kube, released):
    helm(kube, "install", released / SITE.name, A_SITE | {"datasets": {}})
    assert "--reset-then-reuse-values" in helm(kube, "upgrade", SITE, {}, "--reuse-values", succeeds=False).stderr
    assert "fedcore site approve" in helm(kube, "upgrade", SITE, {}, "--reset-then-reuse-values").stdout
    assert json.loads(kube.read("configmap/one-settings")["data"]["site.yaml"])["policy"]["approval"]
