"""An offline bundle: every pretrained file that an Experiment needs, in one folder for air-gapped machines."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from fedcore.core.errors import InputError
from fedcore.core.files import replacing, write_whole
from fedcore.models import download
from fedcore.models.foundation.catalogue import image_text_file, weight_files
from fedcore.spec.experiment import Spec
from fedcore.spec.shortcuts import PATCH_MODEL

SUMS, HEADING = "SHA256SUMS", "# fedcore's models, format 1"  # sha256sum --check reads it too


def fetch(spec: Spec, folder: Path) -> dict[str, str]:
    """Adds the Experiment's files to the folder, and returns each one's digest."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / SUMS).exists() and not _is_in_use(folder)):
        raise InputError(f"{folder} exists and is not a folder of models. Give a new or empty one.")
    write_whole(folder / SUMS, _listed(digests := _digests_in(folder)))
    for name, source in (needed := _needed(spec)).items():
        target, digest = folder / name, download.file_digest(source)
        if not (target.is_file() and download.file_digest(target) == digest):
            with replacing(target) as draft:
                shutil.copyfile(source, draft)
        elif digests.get(name, digest) != digest and target.samefile(source):
            raise InputError(f"{target} has changed since it was fetched. Delete its folder, and fetch it again.")
        digests[name] = digest
        write_whole(folder / SUMS, _listed(digests))
    return {name: digests[name] for name in needed}


def check_digests(models: Collection[str] | None = None) -> int:
    """Verifies the files of `models` in FEDCORE_MODELS, by default all of them, and returns their number."""
    root = os.environ.get("FEDCORE_MODELS")
    listed = _digests_in(Path(root)) if root else {}
    files = {name: digest for name, digest in listed.items() if models is None or name.rpartition("/")[0] in models}
    for name, digest in files.items():
        if not (path := Path(root or "", name)).is_file() or download.file_digest(path) != digest:
            fault = "does not match its digest" if path.exists() else "is missing"
            raise InputError(f'Its copy of {name} {fault}. Copy the folder from "fedcore models fetch" again.')
    return len(files)


def _needed(spec: Spec) -> dict[str, Path]:
    """The files that a run needs. They are requested as a run would request them, so that the two cannot differ."""
    model = spec.model
    with download.noting() as found:
        if model.name.startswith("hf:"):
            from fedcore.models.hugging_face import HubModel

            source = HubModel.of(model)
            source.tokenising(model.max_tokens) if source.reads_texts else source.image_recipe()
            if model.pretrained:
                source.folder("model.safetensors")
        elif model.pretrained:
            from fedcore.models.imagenet import pretrained

            pretrained(model)
        if spec.uses_patch_model:
            download.model_folder(PATCH_MODEL)
        if spec.concepts:
            weight_files(spec.concepts)
            if spec.concepts.named:
                image_text_file(spec.concepts)
    return found


def _is_in_use(folder: Path) -> bool:
    return Path(os.environ.get("FEDCORE_MODELS") or "/dev/null").resolve() == folder.resolve()


def _listed(digests: dict[str, str]) -> str:
    return "".join([f"{HEADING}\n", *(f"{digest}  {name}\n" for name, digest in sorted(digests.items()))])


def _digests_in(folder: Path) -> dict[str, str]:
    if not (path := folder / SUMS).is_file():
        return {}
    heading, *lines = path.read_text("utf-8-sig", errors="replace").splitlines() or [""]
    entries = [re.fullmatch(r"([0-9a-f]{64})  ((?:\w[\w.-]*/)+\w[\w.-]*)", line) for line in lines if line]
    if heading != HEADING or not all(entries):
        raise InputError(f"Its {SUMS} is damaged, or from a newer fedcore. Copy the models again, or upgrade fedcore.")
    return {entry[2]: entry[1] for entry in entries if entry}
