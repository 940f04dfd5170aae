"""Both charts, through the real Helm and a real API server. "make test-cluster" runs their pods."""

import base64
import json
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedcore.bus.accounts import site_user
from fedcore.bus.connection import Login
from fedcore.federation import settings
from fedcore.federation.policy import Policy
from fedcore.hub.address import login_for
from fedcore.site.file import SiteFile
from fedcore.spec.loading import load_experiment
from tests.needs import REPOSITORY

HUB, SITE = REPOSITORY / "helm/fedcore-hub", REPOSITORY / "helm/fedcore-site"
AWKWARD = 'Tartu "Ülikool": {{ .Values }} #1'
A_SITE = {
    "site": AWKWARD,
    "hub": {"url": "tls://hub.example.org:7422", "user": site_user(AWKWARD), "password": "007"},
    "datasets": {
        "retina: 2025": {"claim": "photos", "path": "it's here"},
        "no": {"claim": "photos", "classes": {"<\U0001f408>": "cat"}},
    },
}
WATCHED = {"networkPolicy": {"metricsFrom": [{"namespaceSelector": {}}]}, "imagePullSecrets": ["ours"]}
OPEN = {"access": {"host": "192.0.2.7", "port": 7422, "type": "LoadBalancer", "from": ["198.51.100.0/24"]}}
OFFLINE = {"models": {"claim": "models", "path": "all"}}
BY_443 = {"ingress": {"host": "hub.example.org", "className": "nginx"}}
VARIANTS = {
    "hub": (HUB, {}),
    "large hub": (HUB, {"nats": {"replicas": 3}} | OPEN | BY_443 | OFFLINE | WATCHED),
    "own broker": (HUB, {"nats": {"enabled": False}, "loginSecret": "ours"}),
    "site": (SITE, A_SITE),
    "large site": (SITE, A_SITE | {"pool": {"enabled": True}, "groups": [100]} | OFFLINE | WATCHED),
}


def rendered(kube, chart, values):
    text = kube.helm("template", "one", chart, "-f-", text=json.dumps(values, ensure_ascii=False)).stdout
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def test_the_charts_pass_lint_and_are_of_this_version(kube):
    kube.helm("lint", "--strict", HUB, SITE)
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    for chart in (HUB, SITE):
        assert yaml.safe_load((chart / "Chart.yaml").read_text())["appVersion"] == version
        assert yaml.safe_load((chart / "values.yaml").read_text())["image"] == f"fedcore:{version}"


def test_the_hub_has_the_same_crd_and_role_as_k8s(kube):
    assert (HUB / "crds/crd.yaml").read_text() == (REPOSITORY / "k8s/crd.yaml").read_text(), "run: make docs"
    role = yaml.safe_load((REPOSITORY / "k8s/operator-role.yaml").read_text())
    assert rendered(kube, HUB, {})["Role", "one-operator"]["rules"] == role["rules"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_takes_everything_and_its_pods_are_restricted(kube, variant):
    kube.kubectl("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    kube.kubectl("create", "serviceaccount", "default")
    objects = list(rendered(kube, *VARIANTS[variant]).values())
    kube.kubectl("create", "-f-", text=yaml.safe_dump_all(objects))
    pods = []
    for owner in (one for one in objects if "template" in one.get("spec", {})):
        spec, claims = owner["spec"]["template"]["spec"], owner["spec"].get("volumeClaimTemplates", [])
        spec["volumes"] += [{"name": claim["metadata"]["name"], "emptyDir": {}} for claim in claims]
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": owner["metadata"], "spec": spec})
    assert kube.kubectl("create", "-f-", text=yaml.safe_dump_all(pods)).stdout.count("created") == len(pods) > 0


def site_file(objects, folder):
    """As its pod would read it."""
    (folder / "login.json").write_text(decoded(objects["Secret", "one-login"])["login.json"])
    text = objects["ConfigMap", "one-settings"]["data"]["site.yaml"]
    (folder / "site.yaml").write_text(text.replace("/etc/fedcore/login/", ""))
    return SiteFile.load(folder / "site.yaml")


def test_a_sites_names_reach_its_programs_as_they_are(kube, tmp_path):
    site = site_file(objects := rendered(kube, *VARIANTS["large site"]), tmp_path)
    assert (site.name, site.login(), site.policy.thumbnails) == (AWKWARD, Login(**A_SITE["hub"]), False)
    assert (str(site.datasets["retina: 2025"].path), str(site.models)) == ("/data/photos/it's here", "/data/models/all")
    assert site.datasets["no"].classes == {"<\U0001f408>": "cat"}
    pool = objects["ConfigMap", "one-settings"]["data"]["pool.json"]
    assert settings.InferenceSettings.model_validate_json(pool).cache == site.settings().cache


def test_every_field_of_a_policy_reaches_the_worker(kube, tmp_path):
    lists = {"datasets": ["a"], "tasks": ["train"], "models": ["resnet*"], "submitters": ["abc"]}
    policy = Policy(**lists, secureAggregation=True, epsilon=7.5, approval=True, mostQueries=10**7)
    assert (
        site_file(rendered(kube, SITE, A_SITE | {"policy": policy.model_dump(by_alias=True)}), tmp_path).policy
        == policy
    )


def test_a_site_behind_a_proxy_may_reach_only_that(kube, tmp_path):
    values = {"hub": A_SITE["hub"] | {"url": "wss://hub.example.org"}, "proxy": "http://proxy.example.org:3128"}
    objects = rendered(kube, SITE, A_SITE | OFFLINE | values)
    rules = objects["NetworkPolicy", "one-worker"]["spec"]["egress"]
    assert {port["port"] for rule in rules for port in rule["ports"]} == {53, 3128}
    assert site_file(objects, tmp_path).login().proxy == values["proxy"]


def test_the_ingress_leads_to_a_websocket_that_the_broker_accepts_and_the_sites_trust(kube, nats_server, tmp_path):
    objects = rendered(kube, HUB, BY_443)
    files, ingress = objects["ConfigMap", "one-settings"]["data"], objects["Ingress", "one-web"]["spec"]
    backend = ingress["rules"][0]["http"]["paths"][0]["backend"]["service"]
    (port,) = objects["Service", backend["name"]]["spec"]["ports"]
    assert (port["name"], f'listen: "0.0.0.0:{port["targetPort"]}"' in files["nats.conf"]) == (
        backend["port"]["name"],
        True,
    )
    assert json.loads(files["doorkeeper.json"])["web_url"] == "wss://hub.example.org"
    inner, outer = decoded(objects["Secret", "one-tls"]), decoded(objects["Secret", ingress["tls"][0]["secretName"]])
    for name, text in (inner | {"outer.crt": outer["tls.crt"], "accounts.conf": "HUB {}"}).items():
        (tmp_path / name).write_text(text)
    config = files["nats.conf"].replace("/etc/tls", str(tmp_path)).replace("../door/", "")
    (tmp_path / "nats.conf").write_text(config)
    subprocess.run([nats_server, "-t", "-c", tmp_path / "nats.conf"], env={"POD_NAME": "a"}, check=True)
    verify = ["openssl", "verify", "-CAfile", "ca.crt", "-verify_hostname", "hub.example.org", "outer.crt"]
    subprocess.run(verify, cwd=tmp_path, check=True)


def test_an_offline_site_reaches_only_its_hub_and_its_pool_nothing(kube):
    objects = rendered(kube, SITE, A_SITE | OFFLINE | {"pool": {"enabled": True}})
    worker, pool = (objects["NetworkPolicy", f"one-{part}"]["spec"] for part in ("worker", "pool"))
    assert {port["port"] for rule in worker["egress"] for port in rule["ports"]} == {53, 4222, 7422}
    assert not any([worker.get("ingress"), pool.get("ingress"), pool.get("egress")])
    assert "Service" not in {kind for kind, _ in objects}
    assert "login" not in json.dumps(objects["Deployment", "one-pool"])


def test_an_upgrade_keeps_the_hubs_credentials_and_its_number_of_nodes(kube, tmp_path):
    def secrets():
        return [decoded(json.loads(kube.kubectl("get", "secret", name, "-o=json").stdout)) for name in names]

    names = ["hub-login", "hub-tls"]
    assert "port-forward" in kube.helm("install", "hub", HUB, "--skip-crds").stdout
    first = secrets()
    kube.helm("upgrade", "hub", HUB)
    assert secrets() == first
    assert "must stay 1" in kube.helm("upgrade", "hub", HUB, "--set=nats.replicas=3", succeeds=False).stderr

    kube.helm("upgrade", "hub", HUB, "--set=access.host=hub.example.org")
    login, tls = secrets()
    assert (login["login.json"], tls["ca.crt"]) == (first[0]["login.json"], first[1]["ca.crt"])
    assert tls["tls.crt"] != first[1]["tls.crt"]
    (tmp_path / "hub.json").write_text(login["hub"])
    assert login_for(str(tmp_path / "hub.json")).url == "tls://hub.example.org:4222"


@pytest.mark.parametrize(
    ("chart", "values", "words"),
    [
        (HUB, {"nats": {"replicas": 2}}, "/nats/replicas"),
        (HUB, {"acess": {}}, "acess"),
        (HUB, {"nats": {"enabled": False}}, "loginSecret"),
        (SITE, {}, "fedcore site add"),
        (SITE, A_SITE | {"hub": {"url": "nats://hub:4222"}}, "tls://"),
        (SITE, A_SITE | {"datasets": {"fundus": {"path": "x"}}}, "claim"),
    ],
)
def test_wrong_values_are_refused(kube, chart, values, words):
    assert (
        words in kube.helm("template", chart, "-f-", text=json.dumps(values, ensure_ascii=False), succeeds=False).stderr
    )


def test_the_example_experiments_are_valid(kube):
    for path in REPOSITORY.glob("k8s/experiments/*.yaml"):
        assert load_experiment(path).metadata.name == path.stem
    kube.kubectl("apply", "--dry-run=server", "-f", REPOSITORY / "k8s/experiments")


def test_the_operators_image_has_all_that_its_programs_import():
    listed = (REPOSITORY / "services/operator/requirements.txt").read_text().splitlines()[1:]
    needed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {canonicalize_name(Requirement(line).name) for line in needed} - set(map(canonicalize_name, listed))
    modules = [
        name for name, owners in packages_distributions().items() if absent >= set(map(canonicalize_name, owners))
    ]
    programs = "fedcore_services.operator.main, fedcore_services.doorkeeper.main"
    assert "torch" in modules
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import {programs}"
    subprocess.run([sys.executable, "-c", code], check=True)
