"""Real pods, from the real Dockerfiles and charts. The tests share one installation, and go in order."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from tests.cluster import images
from tests.commands import summary_of, wait_until

STEPS = ". k8s/chaos/steps.sh\n"
POOL = "--selector app.kubernetes.io/component=pool"


def test_the_deployment_page_leads_to_a_report(consortium):
    assert re.search(r"^oslo +Connected .+ pets\ntartu +Connected .+ pets$", consortium.printed, re.MULTILINE)
    assert re.search(r"^pets +Succeeded +5 +2 ", consortium.printed, re.MULTILINE)
    assert sorted(summary_of(consortium.folder / "runs/pets")["sites"]) == ["oslo", "tartu"]
    assert "tartu" in (consortium.folder / "runs/pets/report.html").read_text()
    assert consortium.kubectl("get pods -o jsonpath={..restartCount}").split() == ["0"] * 7


def test_a_misspelt_field_is_refused_or_invalid(consortium):
    experiment = yaml.safe_load((consortium.folder / "k8s/experiments/pets.yaml").read_text())
    experiment["metadata"]["name"], experiment["spec"]["privacy"] = "misspelt", {"noiseMultipler": 1.1}
    (consortium.folder / "misspelt.yaml").write_text(yaml.safe_dump(experiment))
    assert 'unknown field "spec.privacy.noiseMultipler"' in consortium.kubectl("create -f misspelt.yaml 2>&1 || true")
    consortium.kubectl("create --validate=false -f misspelt.yaml")
    consortium.kubectl("wait experiment/misspelt --for=jsonpath={.status.reason}=Invalid --timeout=5m")
    consortium.kubectl("delete experiment/misspelt --timeout=5m")


def test_a_submitter_owns_their_run_which_waits_for_approval(consortium):
    printed = consortium.at_the_hub("""for name in ana ben; do fedcore submitter add $name --out $name.json; done
        sed -i s/hub-nats.fedcore.svc/localhost/ ana.json ben.json
        fedcore submit k8s/experiments/quorum.yaml --hub ana.json
        for _ in $(seq 100); do fedcore status quorum --hub ana.json | grep -i approv && break; sleep 1; done
        echo "Ben sees $(fedcore status --json --hub ben.json)"
        if fedcore cancel quorum --hub ben.json; then exit 1; fi
        fedcore cancel quorum --hub ana.json
        fedcore delete quorum --hub ana.json""")
    assert "approv" in printed
    assert "Ben sees []" in printed


@pytest.fixture(scope="module")
def undisturbed(consortium):
    consortium.shell(f"{STEPS}begin long; finish")
    return consortium.collect("long", "undisturbed")["model"]["sha256"]


def test_deleting_pods_in_mid_run_leaves_the_model_as_it_was(consortium, undisturbed):
    before = set(consortium.kubectl("get pods -o jsonpath={.items[*].metadata.uid}").split())
    consortium.shell("k8s/chaos/lost-pods.sh")
    assert consortium.collect("long", "lost-pods")["model"]["sha256"] == undisturbed
    assert len(before & set(consortium.kubectl("get pods -o jsonpath={.items[*].metadata.uid}").split())) == 1


def test_so_does_an_upgrade_to_rebuilt_images(consortium, undisturbed):
    consortium.tag += "-again"
    images.provide(consortium.tag)
    upgrade = "helm -n fedcore upgrade --reset-then-reuse-values --set image=$REGISTRY/fedcore:$TAG"
    consortium.shell(f"""{STEPS}begin long; after_rounds 1
        {upgrade} oslo helm/fedcore-site
        {upgrade} tartu helm/fedcore-site
        {upgrade},operatorImage=$REGISTRY/fedcore-operator:$TAG hub helm/fedcore-hub
        kubectl rollout status statefulset/hub-nats
        kubectl rollout status deployment/hub-operator
        [ "$(status phase)" != Succeeded ]
        finish
        kubectl rollout status deployment""")
    assert consortium.collect("long", "upgraded")["model"]["sha256"] == undisturbed
    running = consortium.kubectl("get pods -o jsonpath={.items[*].spec..image}").split()
    assert {name.rpartition(":")[2] for name in running if "fedcore" in name} == {consortium.tag}


def test_so_does_restoring_a_backup_that_is_some_rounds_old(consortium, undisturbed):
    consortium.shell(f"""{STEPS}begin long; after_rounds 1
        k8s/backup.sh save fedcore hub backup
        kubectl rollout status statefulset/hub-nats
        after_rounds 4
        k8s/backup.sh restore fedcore hub backup
        [ "$(status phase)" != Succeeded ]
        finish
        command kubectl -n fedcore apply --dry-run=server -f backup/authority.yaml""")
    assert consortium.collect("long", "restored")["model"]["sha256"] == undisturbed


@pytest.mark.skipif(bool(images.NAMED_REGISTRY), reason="it would change a StorageClass")
def test_an_upgrade_grows_the_store_or_changes_nothing(consortium):
    def sizes():
        settings = consortium.kubectl("get configmap/hub-settings -o yaml")
        claim = consortium.kubectl("get pvc/store-hub-nats-0 -o jsonpath={.spec.resources.requests.storage}")
        return claim, int(re.search(r"max_file_store: (\d+)", settings)[1]) / 1e9

    upgrade = "helm -n fedcore upgrade hub helm/fedcore-hub --reset-then-reuse-values --set nats.gigabytes=80"
    consortium.kubectl("""patch storageclass/folders -p '{"allowVolumeExpansion": false}'""")
    assert "needs allowVolumeExpansion" in consortium.shell(f"if {upgrade} 2>&1; then exit 1; fi")
    assert sizes() == ("50G", 45)
    consortium.kubectl("""patch storageclass/folders -p '{"allowVolumeExpansion": true}'""")
    consortium.shell(f"{upgrade} --wait --timeout 10m")
    assert sizes() == ("80G", 72)
    assert "pets" in consortium.at_the_hub("fedcore status")


@pytest.mark.parametrize("experiment", ["quorum", "asynchronous"])
def test_a_site_is_scaled_to_zero_and_back(consortium, experiment):
    consortium.shell(f"k8s/chaos/site-away.sh {experiment}")
    rounds = consortium.collect(experiment, experiment)["train"]["rounds"]
    assert len(rounds) == 60
    assert re.search("T.*-{2,}T", "".join("T" if "tartu" in one["sites"] else "-" for one in rounds))


@pytest.mark.skipif(bool(images.NAMED_REGISTRY), reason="it would change a node")
def test_the_pool_waits_for_a_gpu_node_and_then_does_the_workers_embedding(consortium):
    (models := consortium.folder / "models/facebook").mkdir(parents=True)
    (models / "dinov2-small").symlink_to(Path(os.environ["FEDCORE_TEST_EMBEDDER"]))
    consortium.shell("""k8s/upload.sh fedcore models models $REGISTRY/fedcore:$TAG
        helm -n fedcore upgrade oslo helm/fedcore-site --reset-then-reuse-values \\
          --set models.claim=models,pool.enabled=true,pool.replicas=2,pool.precision=float32
        kubectl -n fedcore rollout status deployment/oslo-worker""")

    def waits_for(words):
        wait_until(lambda: consortium.kubectl(f"get pods {POOL} -o jsonpath={{..message}}").count(words) == 2, 400)
        assert consortium.kubectl(f"get pods {POOL} -o jsonpath={{..phase}}") == "Pending Pending"

    waits_for("node affinity/selector")
    consortium.shell("""kubectl taint node node1 nvidia.com/gpu=present:NoSchedule
        kubectl label node node1 nvidia.com/gpu.present=true""")
    waits_for("Insufficient nvidia.com/gpu")
    concepts = {"segmenter": "slic", "perClass": 2, "imagesPerClass": 6, "embedSize": 28, "named": 0}
    concepts["testImagesPerClass"] = 0  # so that there is one shard for each replica
    spec = {"dataset": "pets", "model": {"name": "small_cnn"}, "train": {"rounds": 1}, "concepts": concepts}
    experiment = {"apiVersion": "fedcore.dev/v1alpha1", "kind": "Experiment", "metadata": {"name": "pooled"}}
    spec["participation"] = {"exclude": ["tartu"]}
    (consortium.folder / "pooled.yaml").write_text(yaml.safe_dump(experiment | {"spec": spec}))
    consortium.shell("""kubectl patch node node1 --subresource=status \\
          -p '{"status": {"capacity": {"nvidia.com/gpu": 2}}}'
        kubectl -n fedcore rollout status deployment/oslo-pool --timeout=10m
        kubectl -n fedcore apply -f pooled.yaml
        kubectl -n fedcore wait experiment/pooled --for=condition=Accepted --timeout=10m""")
    consortium.shell(f"{STEPS}name=pooled; approve oslo --consent updates; finish")
    assert len(consortium.collect("pooled", "pooled")["concepts"]) == 4
    events = [json.loads(line)["event"] for line in consortium.kubectl(f"logs {POOL} --tail=-1").splitlines()]
    assert sorted(events) == sorted(["joined the pool", "claimed a shard", "settled a shard"] * 2)
    consortium.shell("""kubectl taint node node1 nvidia.com/gpu-
        kubectl -n fedcore scale deployment/oslo-pool --replicas=0""")


def test_a_revoked_site_is_out_and_nothing_restarts(consortium):
    get_containers = "get pods --selector app.kubernetes.io/instance=hub -o jsonpath={..containerID}"
    containers = set(consortium.kubectl(get_containers).split())  # kubectl gives them in no fixed order
    listed = json.loads(consortium.at_the_hub("fedcore site revoke tartu >&2; fedcore site list --json"))
    assert {row["name"]: row["state"] for row in listed} == {"oslo": "Connected", "tartu": "Revoked"}
    consortium.kubectl("wait pods -l app.kubernetes.io/instance=tartu --for=condition=Ready=false --timeout=30s")
    assert set(consortium.kubectl(get_containers).split()) == containers


def test_a_hub_of_three_nodes_rendered_without_a_cluster_admits_sites_and_outlasts_a_node(consortium, undisturbed):
    consortium.shell("""kubectl -n fedcore delete experiments --all
        helm -n fedcore uninstall hub oslo tartu --wait
        kubectl -n fedcore delete pvc/store-hub-nats-0 secret/hub-authority
        helm -n fedcore template hub helm/fedcore-hub --set nats.replicas=3,coordinator.replicas=1 \\
          --set image=$REGISTRY/fedcore:$TAG,operatorImage=$REGISTRY/fedcore-operator:$TAG >hub.yaml
        kubectl -n fedcore apply -f hub.yaml
        kubectl -n fedcore rollout status statefulset/hub-nats --timeout=15m
        kubectl -n fedcore get secret hub-login -o jsonpath={.data.hub} | base64 -d >hub.json
        rm -r sites""")
    consortium.at_the_hub("""for site in oslo tartu; do
          fedcore site add $site
          helm -n fedcore install $site helm/fedcore-site -f sites/$site/values.yaml \\
            --set image=$REGISTRY/fedcore:$TAG,datasets.pets.claim=$site-photos
        done""")
    consortium.shell(f"{STEPS}begin long; after_rounds 1; kubectl delete pod hub-nats-1; finish")
    assert consortium.collect("long", "three-nodes")["model"]["sha256"] == undisturbed
