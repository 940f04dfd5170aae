"""A classifier as plain data: a card that says how to build and feed it, and its weights. No torch.

The layers that each site kept for itself, in one file beside the global model.
"""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import ValidationError, field_validator
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedcore.core.errors import DamagedFileError, InputError, suggestion
from fedcore.core.files import write_whole
from fedcore.core.values import Array, IfSet, Value
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, ResizeCrop, Tokenize
from fedcore.models.contributions import Contributions, Query
from fedcore.models.tensor_files import checked_metadata, metadata_with_digest
from fedcore.models.tensor_files import weights_digest as weights_digest
from fedcore.spec.model import HeadLayer, is_model_name
from fedcore.spec.privacy import Spend

Weights = dict[str, Array]
FORMAT = 1


class OwnHead(Value):
    at: str  # the module that it replaces
    layers: list[tuple[HeadLayer, tuple[int, ...]]]  # each with the shape of its weight


class ModelConfig(Value):
    format: Literal[1] = 1
    architecture: str
    head: Literal["dense", "original"]  # ours, or the one that the model came with
    own_head: OwnHead | None = None  # for an original one that is not its architecture's
    width: int  # how many outputs it has
    classes: list[str]
    outputs: list[int]  # each class's logit
    preparation: ResizeCrop | Tokenize
    config: str | None = None  # for an hf: model: JSON
    mean: tuple[float, ...] = IMAGENET_MEAN  # for each channel that it takes
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def logits(self) -> int:
        """A single output is the second class's logit, beside a 0 for the first."""
        return max(2, self.width)

    @property
    def reads_texts(self) -> bool:
        return isinstance(self.preparation, Tokenize)

    @property
    def framing(self) -> ResizeCrop:
        if isinstance(self.preparation, Tokenize):
            raise InputError(f"This is for models of images, and {self.architecture} reads texts.")
        return self.preparation

    @property
    def is_plugin(self) -> bool:
        return self.architecture.startswith("plugin:")

    @property
    def models_used(self) -> list[str]:
        return [self.architecture]

    @field_validator("architecture")
    @classmethod
    def _names_installed_code(cls, name: str) -> str:
        if not is_model_name(name):
            raise ValueError("not a model's name")
        return name


class Undoing(Value):
    run: str  # the name of the one that is undone
    site: str
    contributions: Contributions  # up to its best round
    spent: Annotated[dict[str, list[Spend]] | None, IfSet] = None  # of each site's privacy, by that run


class Upload(Value):
    """What the command read from the files that an Experiment names."""

    weights: Weights  # of a model that was trained elsewhere, or none
    card: ModelConfig | None = None  # if fedcore wrote that file
    undoing: Undoing | None = None  # if it is an earlier run's, from which a site is to be taken out
    dictionary: bytes | None = None  # the file of concepts to start from
    query: Annotated[Query | None, IfSet] = None  # if the sites are only to be asked about an earlier run's model

    def digest(self) -> str:
        more = {"/dictionary": np.frombuffer(self.dictionary, np.uint8)} if self.dictionary else {}
        return weights_digest(self.weights | more)


class Classifier(Value):
    card: ModelConfig
    weights: Weights

    def with_weights(self, weights: Weights) -> "Classifier":
        return Classifier(card=self.card, weights=weights)

    def save(self, path: Path) -> None:
        weights = {name: np.asarray(array, order="C") for name, array in self.weights.items()}  # as it saves the buffer
        write_whole(path, save(weights, metadata_with_digest(self.card.model_dump(mode="json"), weights)))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "np") as stored:
                weights = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
                about = checked_metadata(stored.metadata() or {}, weights, path)
            return cls(card=ModelConfig.model_validate(about), weights=weights)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read ({error}). Copy it again from the run that made it.") from None
        except (KeyError, ValidationError):
            raise InputError(f"{path} was written by a newer fedcore or by another program. Upgrade fedcore.") from None
        except (ValueError, TypeError):
            raise DamagedFileError(path, "its metadata or a tensor's type cannot be read") from None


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
