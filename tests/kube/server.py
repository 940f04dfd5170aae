"""A real Kubernetes API server on loopback, with the CRD and the operator's Role, and the real kubectl and Helm."""

import json
import secrets
import subprocess
from contextlib import contextmanager

import yaml

from fedcore.local.deployment import free_port
from fedcore.local.processes import Processes, Program
from tests.commands import wait_until
from tests.needs import REPOSITORY

API = "kube-apiserver"


class ApiServer:
    def __init__(self, programs, folder, processes):
        self._programs, self._folder, self._processes = programs, folder, processes
        self._port, self._etcd = free_port(), f"http://127.0.0.1:{free_port()}"
        self.namespace = "default"

    def set_up(self):
        folder, tokens = self._folder, {user: secrets.token_hex() for user in ("admin", "operator")}
        (folder / "tokens").write_text(f"{tokens['admin']},admin,1,system:masters\n{tokens['operator']},operator,2\n")
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(["openssl", *request.split(), "-keyout=key", "-out=cert"], cwd=folder, check=True)
        for user, token in tokens.items():
            cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": str(folder / "cert")}
            config = {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": user, "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
                "current-context": "test",
            }
            self.kubeconfig(user).write_text(yaml.safe_dump(config))
        self._start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=self._etcd,
            advertise_client_urls=self._etcd,
            listen_peer_urls=f"http://127.0.0.1:{free_port()}",
        )
        self.start()
        self.kubectl("apply", "-f", REPOSITORY / "k8s/crd.yaml")
        wait_until(lambda: self.kubectl("get", "experiments", succeeds=None).returncode == 0)
        wait_until(lambda: self.apply("test", "--dry-run=server", succeeds=None, misspelt=1).returncode)

    def start(self):
        key, cert = self._folder / "key", self._folder / "cert"
        self._start(
            API,
            etcd_servers=self._etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=self._port,
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=self._folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=cert,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
            watch_cache="false",  # so that a watch expires when etcd forgets
        )
        wait_until(lambda: self.kubectl("get", "--raw=/readyz", succeeds=None).returncode == 0)

    def kill(self):
        self._processes.kill(API)

    def forget_history(self):
        etcdctl = [self._programs / "etcdctl", f"--endpoints={self._etcd}"]
        written = subprocess.run([*etcdctl, "put", "any", "thing", "-w=json"], capture_output=True, check=True)
        subprocess.run([*etcdctl, "compact", str(json.loads(written.stdout)["header"]["revision"])], check=True)

    def kubeconfig(self, user):
        return self._folder / f"{user}.kubeconfig"

    def enter_a_new_namespace(self):
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", self.namespace)
        self.kubectl("apply", "-f", REPOSITORY / "k8s/operator-role.yaml")
        self.kubectl("create", "rolebinding", "operator", "--role=fedcore-operator", "--user=operator")

    def kubectl(self, *arguments, succeeds=True, text=None):
        own = [f"--kubeconfig={self.kubeconfig('admin')}", f"--cache-dir={self._folder}/cache", f"-n={self.namespace}"]
        command = [self._programs / "kubectl", *own, *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
        assert succeeds in (None, done.returncode == 0), done.stdout + done.stderr
        return done

    def helm(self, *arguments, succeeds=True, text=None):
        command = [
            self._programs / "helm",
            f"--kubeconfig={self.kubeconfig('admin')}",
            "-n",
            self.namespace,
            *arguments,
        ]
        alone = {"HOME": str(self._folder)}  # without the user's plugins and settings
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300, env=alone)
        assert succeeds == (done.returncode == 0), done.stdout + done.stderr
        return done

    def apply(self, name="test", *options, succeeds=True, **spec):
        head = {"apiVersion": "fedcore.dev/v1alpha1", "kind": "Experiment", "metadata": {"name": name}}
        text = json.dumps(head | {"spec": {"dataset": "pets", **spec}})
        return self.kubectl("apply", "-f-", *options, succeeds=succeeds, text=text)

    def create_claim(self, name, mode="ReadWriteOnce", **spec):
        spec |= {"accessModes": [mode], "resources": {"requests": {"storage": "50G"}}}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "-f-", text=json.dumps(claim))

    def read(self, resource):
        return json.loads(self.kubectl("get", resource, "-o=json").stdout)

    def get(self, name="test"):
        return json.loads(self.kubectl("get", "experiment", name, "-o=json").stdout)

    def wait_for(self, field, value, name="test"):
        """The status, once one of its fields has that value."""
        until = f"--for=jsonpath={{.status.{field}}}={value}"
        waited = self.kubectl("wait", f"experiment/{name}", until, "--timeout=120s", "-o=json", succeeds=None)
        assert waited.returncode == 0, self.get(name).get("status")
        return json.loads(waited.stdout)["status"]

    def events(self):
        found = json.loads(self.kubectl("get", "events", "-o=json").stdout)["items"]
        return sorted(found, key=lambda event: int(event["metadata"]["resourceVersion"]))

    def _start(self, name, **flags):
        given = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        self._processes.start(Program(name, [self._programs / name, *given]))


@contextmanager
def api_server(programs, folder):
    with Processes(folder / "logs") as processes:
        (server := ApiServer(programs, folder, processes)).set_up()
        yield server
