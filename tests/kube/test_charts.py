"""Both charts, through the real Helm and a real API server. "make test-cluster" runs their pods."""

import asyncio
import base64
import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from typer.main import get_command

from fedcore.bus.accounts import site_user
from fedcore.bus.connection import Login
from fedcore.cli.main import app
from fedcore.local.nats_server import RELEASE
from fedcore.site.config import InferenceSettings, SiteFile
from fedcore.site.policy import Policy
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.loading import load_experiment
from tests.durability.bed import TOTAL, toy_hub
from tests.harness import asynchronous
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
BY_443 = {"ingress": {"host": "hub.example.org", "className": "ours", "controller": "haproxy"}}
TOKEN = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hugging-face", "key": "token"}}}
WITH_ENV = {"env": [TOKEN, {"name": "OMP_NUM_THREADS", "value": "3"}], "envFrom": [{"secretRef": {"name": "more"}}]}
SIGN_IN = {"host": "console.example.org", "proxy": {"image": "oauth2-proxy"}, "administrators": ["-ada: #1"]}
CONSOLE, SIGNED_IN = {"console": {"enabled": True}}, {"console": {"enabled": True, "signIn": SIGN_IN}}
WITH_CLUSTER = "--dry-run=server"
VARIANTS = {
    "hub": (HUB, {}),
    "large hub": (HUB, {"nats": {"replicas": 3}} | OPEN | BY_443 | OFFLINE | WATCHED | SIGNED_IN),
    "grown hub": (HUB, {"nats": {"gigabytes": 1000, "initialGigabytes": 50}} | WITH_ENV | CONSOLE),
    "own broker": (HUB, {"nats": {"enabled": False}, "loginSecret": "ours"}),
    "site": (SITE, A_SITE),
    "large site": (SITE, A_SITE | {"pool": {"enabled": True}, "groups": [100]} | OFFLINE | WATCHED | SIGNED_IN),
}


def rendered(kube, chart, values, *options):
    """Without a cluster, unless the options have WITH_CLUSTER."""
    text = kube.helm("template", "one", chart, "-f-", *options, text=json.dumps(values, ensure_ascii=False)).stdout
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def test_the_charts_pass_lint_and_are_of_this_version(kube):
    kube.helm("lint", "--strict", HUB, SITE)
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    for chart in (HUB, SITE):
        assert yaml.safe_load((chart / "Chart.yaml").read_text())["appVersion"] == version
        assert yaml.safe_load((chart / "values.yaml").read_text())["image"] == f"fedcore:{version}"


def test_the_hub_has_the_same_policy_and_role_as_k8s(kube):
    _, policy, _ = yaml.safe_load_all((REPOSITORY / "k8s/crd.yaml").read_text())
    objects = rendered(kube, HUB, {})
    assert (
        objects["ValidatingAdmissionPolicy", f"known-fields.one.{kube.namespace}.fedcore.dev"]["spec"] == policy["spec"]
    )
    role = yaml.safe_load((REPOSITORY / "k8s/operator-role.yaml").read_text())
    assert objects["Role", "one-operator"]["rules"] == role["rules"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_takes_everything_and_its_pods_are_restricted(kube, variant):
    kube.kubectl("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    kube.kubectl("create", "serviceaccount", "default")
    objects = list(rendered(kube, *VARIANTS[variant]).values())
    kube.kubectl("create", "-f-", text=yaml.safe_dump_all(objects))
    pods = []
    for owner in (one for one in objects if "template" in one.get("spec", {})):
        spec, claims = owner["spec"]["template"]["spec"], owner["spec"].get("volumeClaimTemplates", [])
        spec["volumes"] = spec.get("volumes", []) + [
            {"name": claim["metadata"]["name"], "emptyDir": {}} for claim in claims
        ]
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": owner["metadata"], "spec": spec})
    assert kube.kubectl("create", "-f-", text=yaml.safe_dump_all(pods)).stdout.count("created") == len(pods) > 0


@pytest.mark.parametrize(("chart", "values", "pod"), [(HUB, {}, "one-console"), (SITE, A_SITE, "one-worker")])
def test_a_console_is_reached_only_by_port_forward_or_through_the_proxy_that_signs_in(kube, chart, values, pod):
    def console_in(objects):
        """Its containers' names, and its options as the command reads them."""
        containers = {one["name"]: one for one in objects["Deployment", pod]["spec"]["template"]["spec"]["containers"]}
        command, words = get_command(app), containers["console"]["command"][1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        return set(containers) - {"worker"}, command.make_context("console", words).params

    names, options = console_in(plain := rendered(kube, chart, values | CONSOLE))
    assert (names, options["host"], options["user_header"]) == ({"console"}, "127.0.0.1", None)
    assert not {("Service", "one-console"), ("Ingress", "one-console")} & set(plain)
    assert "ingress" not in plain["NetworkPolicy", pod]["spec"]

    names, options = console_in(behind := rendered(kube, chart, values | SIGNED_IN))
    assert (names, options["host"], options["user_header"]) == ({"console", "sign-in"}, "127.0.0.1", "X-Forwarded-User")
    assert (options["url"], list(options["administrators"])) == ("https://console.example.org", ["-ada: #1"])
    assert [one["targetPort"] for one in behind["Service", "one-console"]["spec"]["ports"]] == [4180]
    assert behind["NetworkPolicy", "one-sign-in"]["spec"]["ingress"] == [{"ports": [{"port": 4180}]}]


def test_the_doorkeeper_of_a_replicated_node_is_given_its_store(kube):
    objects = rendered(kube, *VARIANTS["large hub"])
    pod = objects["StatefulSet", "one-nats"]["spec"]["template"]["spec"]
    files = {name: text for one in objects.values() for name, text in one.get("data", {}).items()}
    assert json.loads(files["doorkeeper.json"])["replicated_store"] == "/store/jetstream"
    assert 'store_dir: "/store"' in files["nats.conf"]
    assert {"name": "store", "mountPath": "/store"} in pod["initContainers"][0]["volumeMounts"]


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
    assert InferenceSettings.model_validate_json(pool).cache == site.settings().cache


def test_every_field_of_a_dataset_file_reaches_the_worker(kube, tmp_path):
    table = {"columns": {"label": "dx", "groups": ["sex"]}, "where": {"site": ["a"]}, "splits": {"1": "test"}}
    table |= {"images": "/data/photos/all", "encoding": "cp1251", "sheet": "2025"}
    files = {"patients": "none", "layout": "folders", "frames": "first", "slices": "separate"}
    given = table | files | {"classes": {"0": "cat"}, "corrections": ["/data/photos/decided.csv"]}
    assert {"path", *given} == set(DatasetSpec.model_fields)
    site = site_file(rendered(kube, SITE, A_SITE | {"datasets": {"a": {"claim": "photos", **given}}}), tmp_path)
    assert site.datasets["a"] == DatasetSpec.model_validate(given | {"path": "/data/photos"})


def test_every_field_of_a_policy_reaches_the_worker(kube, tmp_path):
    lists = {
        "datasets": ["a"],
        "tasks": ["train"],
        "models": ["resnet*"],
        "submitters": ["abc"],
        "consent": ["updates"],
    }
    policy = Policy(**lists, secureAggregation=True, epsilon=7.5, approval=False, mostQueries=10**7)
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


def test_a_site_has_the_default_policy_and_so_asks_for_approval(kube, tmp_path):
    policy = site_file(rendered(kube, SITE, A_SITE), tmp_path).policy
    assert (policy.approval, policy.consent, policy) == (True, [], Policy())


def pod_of(objects, component):
    return objects["Deployment", f"one-{component}"]["spec"]["template"]["spec"]


def ports_out(objects, component):
    rules = objects["NetworkPolicy", f"one-{component}"]["spec"]["egress"]
    return {port["port"] for rule in rules for port in rule["ports"]}


@pytest.mark.parametrize(
    "proxy", [{"proxy": "http://proxy:3128"}, {"env": [TOKEN, {"name": "HTTPS_PROXY", "value": "http://proxy:3128"}]}]
)
def test_every_pod_that_downloads_gets_the_environment_and_may_reach_the_proxy(kube, proxy):
    hub = rendered(kube, HUB, WITH_ENV | proxy)
    site = rendered(kube, SITE, A_SITE | {"pool": {"enabled": True}} | WITH_ENV | proxy)
    for objects, component in [(hub, "coordinator"), (site, "worker"), (site, "pool")]:
        (container,) = pod_of(objects, component)["containers"]
        assert TOKEN in container["env"]
        assert {"name": "HTTPS_PROXY", "value": "http://proxy:3128"} in container["env"]
        assert [one["name"] for one in container["env"]].count("OMP_NUM_THREADS") == 1
        assert container["envFrom"] == WITH_ENV["envFrom"]
        assert 3128 in ports_out(objects, component)
    assert "HF_TOKEN" not in json.dumps([hub["Deployment", "one-operator"], hub["StatefulSet", "one-nats"]])


def must_join(objects, component):
    """The components beside which a pod must be placed."""
    affinity = pod_of(objects, component).get("affinity", {}).get("podAffinity", {})
    labels = {
        name.removeprefix("one-"): one["spec"]["template"]["metadata"]["labels"].items()
        for (kind, name), one in objects.items()
        if kind == "Deployment"
    }
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", [])
    return {name for term in terms for name in labels if term["labelSelector"]["matchLabels"].items() <= labels[name]}


def test_pods_that_share_a_claim_of_one_node_are_kept_on_one_node(kube):
    for name, mode in [("once", "ReadWriteOnce"), ("many", "ReadOnlyMany")]:
        kube.create_claim(name, mode=mode)
    for models, options, expected in [
        ({"claim": "once"}, [WITH_CLUSTER], {"coordinator"}),
        ({"claim": "many"}, [WITH_CLUSTER], set()),
        ({"claim": "many"}, [], {"coordinator"}),
        ({"claim": "many", "accessMode": "ReadOnlyMany"}, [], set()),
    ]:
        assert must_join(rendered(kube, HUB, {"models": models}, *options), "coordinator") == expected

    shared = {"cache": {"accessMode": "ReadWriteMany"}, "datasets": {"a": {"claim": "once"}, "b": {"claim": "many"}}}
    both = rendered(kube, SITE, A_SITE | shared | {"pool": {"enabled": True}}, WITH_CLUSTER)
    assert (must_join(both, "pool"), must_join(both, "worker")) == ({"worker"}, {"worker", "pool"})
    one = rendered(kube, SITE, A_SITE | shared | {"pool": {"enabled": True, "datasets": ["b"]}}, WITH_CLUSTER)
    assert must_join(one, "pool") == must_join(one, "worker") == set()
    assert ['"once"' in json.dumps(pod_of(one, part)["volumes"]) for part in ("pool", "worker")] == [False, True]


@pytest.mark.parametrize("controller", ["", "none"])
def test_port_443_leads_to_a_websocket_that_the_broker_accepts_and_the_sites_trust(
    kube, nats_server, tmp_path, controller
):
    objects = rendered(kube, HUB, {"ingress": {"host": "hub.example.org", "controller": controller}}, WITH_CLUSTER)
    files, service = objects["ConfigMap", "one-settings"]["data"], objects["Service", "one-web"]["spec"]
    (port,) = service["ports"]
    assert f'listen: "0.0.0.0:{port["targetPort"]}"' in files["nats.conf"]
    if controller == "none":
        assert (service["type"], ("Ingress", "one-web") in objects) == ("LoadBalancer", False)
        assert '"/etc/web/tls.crt"' in files["nats.conf"]
    else:
        ingress = objects["Ingress", "one-web"]["spec"]
        backend = ingress["rules"][0]["http"]["paths"][0]["backend"]["service"]
        assert backend == {"name": "one-web", "port": {"name": port["name"]}}
        assert ingress["tls"][0]["secretName"] == "one-web"
    assert json.loads(files["doorkeeper.json"])["web_url"] == "wss://hub.example.org"
    for folder in ("tls", "web"):
        (tmp_path / folder).mkdir()
        for name, text in decoded(objects["Secret", f"one-{folder}"]).items():
            (tmp_path / folder / name).write_text(text)
    (tmp_path / "accounts.conf").write_text("HUB {}")
    (tmp_path / "nats.conf").write_text(files["nats.conf"].replace("/etc", str(tmp_path)).replace("../door/", ""))
    subprocess.run([nats_server, "-t", "-c", tmp_path / "nats.conf"], env={"POD_NAME": "a"}, check=True)
    verify = ["openssl", "verify", "-CAfile", "tls/ca.crt", "-verify_hostname", "hub.example.org", "web/tls.crt"]
    subprocess.run(verify, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("controller", "kind", "field"),
    [
        ("none", "Service", "loadBalancerSourceRanges"),
        ("traefik", "Middleware", "sourceRange"),
        ("haproxy", "Ingress", "haproxy.org/allow-list"),
        ("ingress-nginx", "Ingress", "whitelist-source-range"),
    ],
)
def test_access_from_limits_port_443_too(kube, controller, kind, field):
    objects = rendered(kube, HUB, OPEN | {"ingress": {"host": "hub.example.org", "controller": controller}})
    assert re.search(rf'{field}": \[?"198.51.100.0/24"', json.dumps(objects[kind, "one-web"]))
    assert ("nginx" in json.dumps(list(objects.values()))) == (controller == "ingress-nginx")


def test_the_broker_is_supported_syncs_each_write_and_has_a_quarter_of_an_hour_to_start(kube):
    objects = rendered(kube, HUB, {})
    (broker,) = objects["StatefulSet", "one-nats"]["spec"]["template"]["spec"]["containers"]
    assert broker["image"] == f"nats:{RELEASE.removeprefix('v')}-alpine"
    assert broker["startupProbe"]["periodSeconds"] * broker["startupProbe"]["failureThreshold"] >= 900
    assert "sync_interval: always" in objects["ConfigMap", "one-settings"]["data"]["nats.conf"]


@asynchronous
async def test_a_single_broker_gets_past_a_damaged_queue(kube, nats_server, tmp_path, monkeypatch):
    (broker,) = rendered(kube, HUB, {})["StatefulSet", "one-nats"]["spec"]["template"]["spec"]["containers"]
    async with toy_hub(nats_server, tmp_path, monkeypatch) as hub:
        await hub.submit(pause_after=1)
        async with hub.broker_down():
            (state,) = hub.store.glob("**/TASKS/obs/b/o.dat")
            state.write_bytes(state.read_bytes()[:3])
            # The container's command, on this store. The test's own server then takes the place of the pod's.
            command = [
                part.replace("nats-server", "echo").replace("/store", str(hub.store)) for part in broker["command"]
            ]
            assert await asyncio.to_thread(subprocess.check_output, command) == b"--config /etc/nats/nats.conf\n"
            assert not state.exists()
        assert await hub.total() == TOTAL


def test_an_offline_site_reaches_only_its_hub_and_its_pool_nothing(kube):
    objects = rendered(kube, SITE, A_SITE | OFFLINE | {"pool": {"enabled": True}})
    worker, pool = (objects["NetworkPolicy", f"one-{part}"]["spec"] for part in ("worker", "pool"))
    assert {port["port"] for rule in worker["egress"] for port in rule["ports"]} == {53, 4222, 7422}
    assert not any([worker.get("ingress"), pool.get("ingress"), pool.get("egress")])
    assert "Service" not in {kind for kind, _ in objects}
    assert "login" not in json.dumps(objects["Deployment", "one-pool"])


@pytest.mark.parametrize(
    ("chart", "values", "words"),
    [
        (HUB, {"nats": {"replicas": 2}}, "/nats/replicas"),
        (HUB, {"acess": {}}, "acess"),
        (HUB, {"nats": {"enabled": False}}, "loginSecret"),
        (HUB, {"nats": {"image": "mirror.example.org:5000/nats:2.12-alpine"}}, "2.12, which gets no security fixes"),
        (HUB, OPEN | {"ingress": {"host": "hub.example.org"}}, "Set ingress.controller"),
        (SITE, A_SITE | {"pool": {"datasets": ["retina"]}}, "not among the datasets"),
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
    programs = "fedcore_services.operator.main, fedcore_services.doorkeeper.main, fedcore.kube.setup"
    assert "torch" in modules
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import {programs}"
    subprocess.run([sys.executable, "-c", code], check=True)
