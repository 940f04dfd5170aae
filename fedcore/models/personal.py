"""The layers that each site kept for itself, in one file beside the global model."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedcore.errors import InputError, suggestion
from fedcore.files import write_whole
from fedcore.models.classifier import Classifier, Weights

FORMAT = 1


def save_personal(by_site: dict[str, Weights], path: Path) -> None:
    arrays = {f"{index}/{name}": array for index, own in enumerate(by_site.values()) for name, array in own.items()}
    write_whole(path, save(arrays, metadata={"fedcore": json.dumps({"format": FORMAT, "sites": list(by_site)})}))


def with_personal(model: Classifier, path: Path, site: str) -> Classifier:
    try:
        with safe_open(path, "np") as stored:
            about = json.loads(stored.metadata()["fedcore"])
            if about["format"] != FORMAT:
                raise InputError(f"{path} was written by a newer fedcore. Upgrade fedcore.")
            if site not in about["sites"]:
                raise InputError(f'"{site}" has no layers of its own in this run. {suggestion(site, about["sites"])}')
            prefix = f"{about['sites'].index(site)}/"
            own = {key.removeprefix(prefix): stored.get_tensor(key) for key in stored.keys() if key.startswith(prefix)}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy it again from the run that made it.") from None
    return model.with_weights(model.weights | own)
