"""`make test-cluster`: runs this folder's tests on the cluster that is named, or else on a private one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from fedcore.models.download import model_folder
from tests.cluster.images import KEPT

HERE = Path(__file__).parent
NAME_ONE = "Or name a cluster, with FEDCORE_TEST_KUBECONFIG and FEDCORE_TEST_REGISTRY."

os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
os.environ["FEDCORE_TEST_EMBEDDER"] = str(model_folder("facebook/dinov2-small"))
os.environ.pop("FEDCORE_HUB", None)
tests = [sys.executable, "-m", "pytest", HERE, f"--basetemp={KEPT / 'tests'}", "--exitfirst", "-v", *sys.argv[1:]]
KEPT.mkdir(parents=True, exist_ok=True)

if named := os.environ.get("FEDCORE_TEST_KUBECONFIG"):
    if not os.environ.get("FEDCORE_TEST_REGISTRY"):
        sys.exit("Set FEDCORE_TEST_REGISTRY to where the images may be pushed, as in registry.example.org/team.")
    sys.exit(subprocess.call(tests, env=os.environ | {"KUBECONFIG": str(Path(named).absolute())}))

for has, need in [
    (os.geteuid() == 0, "root"),
    (Path("/sys/fs/cgroup/memory").is_dir(), "cgroup v1"),
    (shutil.which("apt-get") and shutil.which("micromamba"), "Debian 12 and micromamba"),
]:
    if not has:
        sys.exit(f"The private cluster needs {need}. {NAME_ONE}")
sys.exit(subprocess.call([HERE / "fetch.sh", KEPT]) or subprocess.call([HERE / "private.sh", KEPT, *tests]))
