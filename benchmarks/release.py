"""The `fedcore` command of version 0.1.0 and of this checkout, timed from start to end with an empty cache."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from functools import cache
from pathlib import Path

from fedcore.local.nats_server import find_server
from fedcore.models.download import CONFIG_AND_WEIGHTS, model_folder
from fedcore.models.foundation.catalogue import SIGLIP_FILES

RELEASE, FOLDER = "41dac5c", Path("build/release").absolute()
OURS = [sys.executable, "-m", "fedcore"]
MODELS = {
    "timm/resnet18.a1_in1k": CONFIG_AND_WEIGHTS,
    "facebook/dinov2-small": CONFIG_AND_WEIGHTS,
    "facebook/sam2.1-hiera-tiny": CONFIG_AND_WEIGHTS,
    "google/siglip-base-patch16-224": SIGLIP_FILES,
}


@cache
def released() -> list[str]:
    """The command of version 0.1.0. Its environment borrows our packages, so that both compute with the same torch."""
    if not (ours := Path(sysconfig.get_path("purelib", vars={"base": FOLDER}), "ours.pth")).exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDER], check=True)
        source = f"git+{Path(subprocess.getoutput('git rev-parse --show-toplevel')).as_uri()}@{RELEASE}"
        subprocess.run([FOLDER / "bin/pip", "install", "--quiet", "--no-deps", source], check=True)
        ours.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return [str(FOLDER / "bin/fedcore")]


def seconds_of(command: list[str], *arguments: object, folder: Path) -> float:
    """Runs a command in a new `folder`, with the settings of a user who has set none. Downloads are not timed."""
    for model, files in MODELS.items():
        model_folder(model, files)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "GOMP_SPINCOUNT")}
    environment |= {"FEDCORE_CACHE": str(folder.absolute() / "cache"), "FEDCORE_NATS_SERVER": str(find_server(print))}
    began = time.monotonic()
    with (folder / "log").open("w") as log:
        if subprocess.call([*command, *map(str, arguments)], cwd=folder, env=environment, stdout=log, stderr=log):
            sys.exit(f"A run failed: see {log.name}.")
    return time.monotonic() - began
