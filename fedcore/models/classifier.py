"""A classifier as plain data: its config, its weights and the sites' personalised layers. It imports no torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, ValidationError, ValidationInfo, field_validator
from safetensors import SafetensorError

from fedcore.bus.messages import EarlierSplits, RunId
from fedcore.core.errors import DamagedFileError, InputError, suggestion
from fedcore.core.values import Array, IfSet, Value
from fedcore.data.looks import SiteLook
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, ResizeCrop, Tokenize
from fedcore.data.regions import Region
from fedcore.data.resampling import Resample
from fedcore.models.contributions import Contributions, Query
from fedcore.models.tensor_files import newer_format_error, read_tensor_file, weights_digest, write_tensor_file
from fedcore.problems.decision import ARGMAX, Decision, default_positive
from fedcore.problems.value_scale import ValueScale
from fedcore.spec.dataset import ProblemName
from fedcore.spec.model import HeadLayer, is_model_name, is_own
from fedcore.spec.privacy import Spend
from fedcore.spec.train import MAX_RANK

Weights = dict[str, Array]
Cue = SiteLook | Region  # what a model may take for a class
FORMAT = 1
LATER_FIELDS = ("decision", "task", "value_scale", "adapters")  # a model that needs none also opens in fedcore 0.1.0


class OwnHead(Value):
    at: str  # the module that it replaces
    layers: list[tuple[HeadLayer, tuple[int, ...]]]  # each with the shape of its weight


class Adapters(Value):
    rank: int = Field(ge=1, le=MAX_RANK)
    layers: list[str]  # that have a low-rank adapter


class ModelConfig(Value):
    """How to build a model and preprocess its inputs, and which logit belongs to each class."""

    format: Literal[1] = 1
    architecture: str
    head: Literal["dense", "decoder", "original"]  # ours for classes, ours for masks, or the model's own
    own_head: OwnHead | None = None  # for an original one that is not its architecture's
    width: int  # how many outputs it has
    classes: list[str]
    outputs: list[int]  # each class's logit
    preparation: ResizeCrop | Resample | Tokenize
    config: str | None = None  # for an hf: model: JSON
    mean: tuple[float, ...] = IMAGENET_MEAN  # for each channel that it takes
    std: tuple[float, ...] = IMAGENET_STD
    decision: Annotated[Decision | None, IfSet] = None  # if it is not plain softmax and argmax
    task: ProblemName = "multiclass"
    value_scale: Annotated[ValueScale | None, IfSet] = None  # of a regression, whose one class is the number's name
    adapters: Annotated[Adapters | None, IfSet] = None

    @property
    def has_one_class(self) -> bool:
        """Whether each example has exactly one of the classes, so that their logits compete."""
        return self.task in ("multiclass", "ordinal")

    @property
    def segments(self) -> bool:
        """Whether it predicts masks. Its first output is then the background's."""
        return self.task == "segmentation"

    def chosen_class(self, name: str | None) -> int | None:
        """The index of the class that a user asked to have explained, if any."""
        if name is not None and name not in self.classes:
            raise InputError(f'--class cannot be "{name}". {suggestion(name, self.classes)}')
        return None if name is None else self.classes.index(name)

    @property
    def rule(self) -> Decision:
        return self.decision or ARGMAX

    @property
    def positive(self) -> int | None:
        """The index of the positive class, if there are two classes."""
        if not self.has_one_class:
            return None
        return default_positive(self.classes) if self.rule.positive is None else self.rule.positive

    @property
    def logits(self) -> int:
        """The number of logits. Of two classes, a single output is the second's, beside a 0 for the first."""
        return max(2, self.width) if self.has_one_class or self.segments else self.width

    @property
    def reads_texts(self) -> bool:
        return isinstance(self.preparation, Tokenize)

    @property
    def imaging(self) -> ResizeCrop | Resample:
        if isinstance(self.preparation, Tokenize):
            raise InputError(f"This is for models of images, and {self.architecture} reads texts.")
        return self.preparation

    @property
    def framing(self) -> ResizeCrop:
        """The preprocessing of a classifier of square images in colour or grey, which some analyses need."""
        if isinstance(imaging := self.imaging, Resample):
            raise InputError("This is for classifiers of square images in colour or grey, which this model is not.")
        return imaging

    @property
    def resampling(self) -> Resample:
        assert isinstance(self.preparation, Resample)
        return self.preparation

    @property
    def reads(self) -> str:
        """Its inputs in words, such as "images" or "volumes"."""
        if isinstance(self.preparation, Resample):
            return self.preparation.reads
        return "texts" if self.reads_texts else "images"

    @property
    def reads_volumes(self) -> bool:
        return not self.reads_texts and len(self.imaging.shape) == 3

    def blank(self, count: int) -> np.ndarray:
        """So many black inputs, as if they had been preprocessed."""
        return np.zeros((count, *self.imaging.shape, getattr(self.preparation, "channels", None) or 3), np.uint8)

    @property
    def is_plugin(self) -> bool:
        return is_own(self.architecture)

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
    """What `fedcore undo` takes over from the run from which it unlearns a site."""

    run: str  # the name of the run from which the site is unlearned
    site: str
    contributions: Contributions  # up to its best round
    spent: Annotated[dict[str, list[Spend]] | None, IfSet] = None  # the privacy budget that run spent at each site
    splits: Annotated[EarlierSplits | None, IfSet] = None
    retrains: Annotated[bool, IfSet] = False  # from that run's first weights, in place of the subtraction?
    cues: Annotated[dict[str, Cue] | None, IfSet] = None  # for which that run names the site, by their ids


class Repairing(Value):
    """What `fedcore repair` takes over from the run whose shortcuts it removes."""

    run: str  # the name of the run whose model is repaired
    shortcuts: dict[str, Cue]  # by their ids in that run
    spent: dict[str, list[Spend]] | None
    splits: EarlierSplits


class Continuing(Value):
    """What a run with `--from` takes over from the run that it continues."""

    run: str  # the name of the run that this one goes on from
    spent: dict[str, list[Spend]] | None
    splits: EarlierSplits
    training: bytes | None  # its `Resumption`, packed, if it trained


class Comparing(Value):
    """The first of two models that the sites are to compare. The upload's own is the second."""

    card: ModelConfig
    weights: Weights
    runs: tuple[RunId, RunId]  # that made them
    left_out: Annotated[list[str] | None, IfSet] = None  # the sites whose own figures either run withheld


class Upload(Value):
    """What the command read from the files that an Experiment names."""

    weights: Weights  # of a model that was trained elsewhere, or none
    card: ModelConfig | None = None  # if fedcore wrote that file
    undoing: Undoing | None = None  # if it is an earlier run's, from which a site is to be taken out
    dictionary: bytes | None = None  # the file of concepts to start from
    query: Annotated[Query | None, IfSet] = None  # if the sites are only to be asked about an earlier run's model
    repairing: Annotated[Repairing | None, IfSet] = None  # if it is an earlier run's, whose shortcuts are to go
    continuing: Annotated[Continuing | None, IfSet] = None  # if it is an earlier run's, which is to go on
    comparing: Annotated[Comparing | None, IfSet] = None
    reference: Annotated[bytes | None, IfSet] = None  # the model's drift reference, packed, for a schedule of checks

    @property
    def earlier(self) -> Undoing | Repairing | Continuing | None:
        """The run that this one goes on from, with its splits and the privacy that it has spent."""
        return self.undoing or self.repairing or self.continuing

    def digest(self) -> str:
        files = {"/dictionary": self.dictionary, "/training": self.continuing and self.continuing.training}
        more = {name: np.frombuffer(content, np.uint8) for name, content in files.items() if content}
        return weights_digest(self.weights | more)


class Classifier(Value):
    """A model as plain arrays, which can be stored or sent to a site in a task.

    Args:
        card: Its ModelConfig. `card.classes` are the names of its classes.
        weights: Its state dict, as numpy arrays.

    Example:
        >>> model = Classifier.load(Path("runs/first/model.safetensors"))
        >>> model.card.classes
    """

    card: ModelConfig
    halved: Annotated[list[str] | None, IfSet] = None  # the float32 tensors that travel in float16
    weights: Weights

    @field_validator("weights")
    @classmethod
    def _widened(cls, weights: Weights, info: ValidationInfo) -> Weights:
        return _cast(weights, info.data.get("halved") or [], np.float32)

    def _for_sending(self) -> Self:
        return self.model_copy(update={"weights": _cast(self.weights, self.halved or [], np.float16)})

    def sent_in_float16(self, names: Iterable[str]) -> "Classifier":
        """The same model, whose receiver gets those tensors rounded. One that float16 cannot hold is sent as it is."""
        tensors, largest = {name: self.weights[name] for name in names}, np.finfo(np.float16).max
        fit = [name for name, own in tensors.items() if own.dtype == np.float32 and (np.abs(own) <= largest).all()]
        return Classifier(card=self.card, halved=fit, weights=self.weights)

    def with_weights(self, weights: Weights) -> "Classifier":
        return Classifier(card=self.card, weights=weights)

    def deciding(self, decision: Decision) -> "Classifier":
        card = self.card.model_copy(update={"decision": None if decision == ARGMAX else decision})
        return Classifier(card=card, weights=self.weights)

    def unfitted(self) -> "Classifier":
        """The model without the temperature and thresholds, which hold only for the weights they were fitted to."""
        return self.deciding(Decision(positive=self.card.rule.positive))

    def save(self, path: Path) -> None:
        weights = {name: np.asarray(array, order="C") for name, array in self.weights.items()}  # as it saves the buffer
        unused = {name for name in LATER_FIELDS if getattr(self.card, name) == ModelConfig.model_fields[name].default}
        write_tensor_file(path, weights, self.card.model_dump(mode="json", exclude=unused))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            weights, metadata = read_tensor_file(path, path, version=None)  # ModelConfig validates the format
            return cls(card=ModelConfig.model_validate(metadata), weights=weights)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read ({error}). Copy it again from the run that made it.") from None
        except (KeyError, ValidationError):
            raise newer_format_error(path, " or by another program") from None
        except (ValueError, TypeError):
            raise DamagedFileError(path, "its metadata or a tensor's type cannot be read") from None


def _cast(weights: Weights, names: Iterable[str], dtype: type[np.floating]) -> Weights:
    return weights | {name: weights[name].astype(dtype, copy=False) for name in weights.keys() & names}


def save_personal(by_site: dict[str, Weights], path: Path) -> None:
    arrays = {f"{index}/{name}": array for index, own in enumerate(by_site.values()) for name, array in own.items()}
    write_tensor_file(path, arrays, {"format": FORMAT, "sites": list(by_site)}, with_digest=False)


def with_personal(model: Classifier, path: Path, site: str) -> Classifier:
    """The global model with one site's personalised layers, from the file that `save_personal` wrote."""
    try:
        arrays, metadata = read_tensor_file(path, path, FORMAT)
        if site not in (sites := metadata["sites"]):
            raise InputError(f'"{site}" has no layers of its own in this run. {suggestion(site, sites)}')
        prefix = f"{sites.index(site)}/"
        own = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy it again from the run that made it.") from None
    return model.with_weights(model.weights | own)
