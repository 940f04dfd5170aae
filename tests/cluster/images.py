"""Builds the images from the real Dockerfiles, and gets them to the cluster."""

import json
import os
import subprocess
from pathlib import Path

from fedcore.core.files import file_digest
from tests.needs import REPOSITORY

KEPT = Path(os.environ.get("FEDCORE_TEST_CLUSTER_CACHE") or REPOSITORY / "build/cluster").absolute()
NAMED_REGISTRY = os.environ.get("FEDCORE_TEST_KUBECONFIG") and os.environ.get("FEDCORE_TEST_REGISTRY")
REGISTRY = NAMED_REGISTRY or "localhost"
PACKAGES = "/opt/venv/lib/python3.11/site-packages"


def said(*command):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def provide(tag):
    """Each tag's images differ."""
    make = ["make", "-C", REPOSITORY, "images", f"REGISTRY={REGISTRY}", f"TAG={tag}"]
    names = [f"{REGISTRY}/{name}:{tag}" for name in ("fedcore", "fedcore-operator")]
    if NAMED_REGISTRY:
        said(*make)
        for name in names:
            said("docker", "push", name)
        return
    bases = [f"BASE={_base('torch')}", f"OPERATOR_BASE={_base('light')}"]
    said(*make, *bases, "BUILD=buildah build --layers --pull-never --isolation chroot")
    for name in names:
        _import(name)


def stand_in_for(nats_image):
    """The private cluster can pull nothing, so the nats-server that fedcore fetches takes the official image's name."""
    name = _commit(
        f"localhost/nats:{file_digest(KEPT / 'nats-server')[:12]}", {KEPT / "nats-server": "/usr/local/bin/"}
    )
    said("buildah", "push", "--quiet", name, f"docker-archive:/var/tmp/nats.tar:{nats_image}")
    said("ctr", "-n=k8s.io", "images", "import", "/var/tmp/nats.tar")


def _base(kind):
    """Its layer is put into the layout as it is. buildah would otherwise compress it anew for each image on it."""
    name = _commit(f"localhost/{kind}:{(KEPT / f'{kind}.tag').read_text().strip()}", {KEPT / kind: PACKAGES})
    (digest,) = json.loads(said("buildah", "inspect", "--type=image", name))["OCIv1"]["rootfs"]["diff_ids"]
    if not (blob := KEPT / "layout/blobs" / digest.replace(":", "/")).exists():
        said("buildah", "push", "--quiet", "--disable-compression", name, f"dir:{KEPT / 'exported'}")
        blob.parent.mkdir(parents=True, exist_ok=True)
        (KEPT / "exported" / blob.name).rename(blob)
    return name


def _commit(name, additions):
    if subprocess.run(["buildah", "images", "--quiet", name], capture_output=True).returncode:
        draft = said("buildah", "from", "scratch")
        root = said("buildah", "mount", draft)
        said("cp", "-aT", KEPT / "system", root)
        for source, target in additions.items():
            said("cp", "-aT" if source.is_dir() else "-a", source, root + target)  # "buildah add" would hash it too
        said("buildah", "config", "--env=PATH=/opt/venv/bin:/usr/local/bin:/usr/bin", draft)
        said("buildah", "commit", "--quiet", "--rm", draft, name)
    return name


def _import(name):
    """Only the layers that containerd lacks are sent, as torch's has gigabytes."""
    layout = KEPT / "layout"
    said("buildah", "push", "--quiet", "--disable-compression", name, f"oci:{layout}:{name}")
    index, known = json.loads((layout / "index.json").read_text()), said("ctr", "-n=k8s.io", "content", "list", "-q")
    (entry,) = [one for one in index["manifests"] if name in one.get("annotations", {}).values()]
    entry["annotations"]["io.containerd.image.name"] = name
    (layout / "index.json").write_text(json.dumps(index | {"manifests": [entry]}))
    manifest = json.loads((layout / "blobs" / entry["digest"].replace(":", "/")).read_text())
    new = [part["digest"] for part in (entry, manifest["config"], *manifest["layers"]) if part["digest"] not in known]
    blobs = sorted({f"blobs/{digest.replace(':', '/')}" for digest in new})
    pipe = 'tar -c -C "$0" oci-layout index.json "$@" | ctr -n=k8s.io images import -'
    said("sh", "-c", pipe, layout, *blobs)
