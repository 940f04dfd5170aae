"""The Experiment's schema: the one source for validation and for docs/experiment.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from fedcore.errors import suggestion
from fedcore.spec.classifiers import BUILT_IN

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class ConflictError(ValueError):
    """Fields that are valid alone do not fit together. `field` is the one to point at, inside the section."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def _shaped(pattern: str, complaint: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f'cannot be "{text}". {complaint}')
        return text

    return AfterValidator(check)


Name = Annotated[
    str,
    _shaped(
        r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?",
        'Use up to 63 lower-case letters, digits, "-" and ".", with a letter or digit at each end.',
    ),
]
DatasetName = Annotated[
    str, _shaped(r"[^/\\]{1,200}", "Give a name, not a path: each site maps the name to its own files.")
]
Duration = Annotated[str, _shaped(r"(\d{1,9}(\.\d+)?[smhd])+", "Write a duration such as 90s, 30m or 1h30m.")]
HubName = Annotated[
    str,
    _shaped(
        r"\w[\w.-]*/\w[\w.-]*",
        "Give a model's name as OWNER/NAME. For a local copy in FOLDER/OWNER/NAME, set FEDCORE_MODELS=FOLDER.",
    ),
]
Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class ModelSpec(Section):
    name: str = "resnet18"
    """`small_cnn`, `resnet18`, `resnet50` or `inception_v3`."""
    pretrained: bool = True
    """Start from ImageNet weights. `small_cnn` has none, so its default is false."""
    image_size: int = Field(224, le=4096)
    """The side of the model's input in pixels. The default is 32 for `small_cnn` and 299 for `inception_v3`."""
    outputs: dict[str, Annotated[int, Field(ge=0, le=1_000_000)]] | None = None
    """With no `train`: a class's output index, as in `{church: 497}`, where its name or WordNet id does not match."""

    @field_validator("name")
    @classmethod
    def _is_built_in(cls, name: str) -> str:
        if name not in BUILT_IN:
            raise ValueError(f'cannot be "{name}". {suggestion(name, BUILT_IN)}')
        return name

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not (built_in := BUILT_IN.get(str(given.get("name")))):
            return given
        size = {} if "image_size" in given else {"imageSize": built_in.image_size}
        return {"pretrained": built_in.weights is not None, **size, **given}

    @model_validator(mode="after")
    def _fits_the_network(self) -> Self:
        built_in = BUILT_IN[self.name]
        if self.pretrained and built_in.weights is None:
            raise ConflictError("pretrained", f"cannot be true: {self.name} has no pretrained weights.")
        if self.image_size < built_in.smallest_size:
            raise ConflictError("imageSize", f"must be at least {built_in.smallest_size} for {self.name}.")
        return self


class Participation(Section):
    sites: Count = 1
    """How many sites to wait for before starting. Others may join later. `fedcore run` sets it."""
    fraction: float = Field(1.0, gt=0, le=1)
    """The share of sites that is sampled for each training round."""
    quorum: Count | None = None
    """The replies that a round needs in order to close at its deadline. By default, all that were asked for."""
    deadline: Duration = "30m"
    """How long a round waits for every site. After that it closes as soon as it has a quorum."""

    @property
    def deadline_seconds(self) -> float:
        return sum(float(number) * SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(\w)", self.deadline))

    def sample_size(self, sites: int) -> int:
        return max(1, round(self.fraction * sites))


class TrainSpec(Section):
    rounds: Count = 20
    """How many times the sites train and their updates are averaged."""
    local_epochs: Count = 2
    """Passes over a site's training images in each round."""
    batch_size: Count = 8
    """Images in each optimiser step."""
    learning_rate: float = Field(1e-3, gt=0)
    """AdamW's learning rate."""
    weight_decay: float = Field(1e-4, ge=0)
    """AdamW's weight decay."""
    strategy: Literal["fedavg", "fedbuff"] = "fedavg"
    """How updates are combined. `fedbuff` is asynchronous: a round is a flush of its buffer."""
    buffer_size: Count | None = None
    """For `fedbuff`: the updates in a flush. By default, half of the sampled sites."""
    staleness_cap: int = Field(20, ge=0, le=1000)
    """For `fedbuff`: how many flushes an update may lag behind and still count."""
    server_learning_rate: float = Field(1.0, gt=0)
    """For `fedbuff`: the size of the step that a flush takes."""

    @model_validator(mode="after")
    def _fits_the_strategy(self) -> Self:
        for name in ("buffer_size", "staleness_cap", "server_learning_rate"):
            if self.strategy != "fedbuff" and getattr(self, name) != TrainSpec.model_fields[name].default:
                raise ConflictError(to_camel(name), 'applies only with "strategy: fedbuff". Add that, or remove it.')
        return self


class ConceptModels(Section):
    segmenter: HubName = "facebook/sam2.1-hiera-tiny"
    """A SAM 2.1 model in transformers' format."""
    image_text: HubName = "google/siglip-base-patch16-224"
    """For `filter: class`: a SigLIP model in transformers' format, or a CLIP model in open_clip's."""
    embedder: HubName = "facebook/dinov2-small"
    """A DINOv2 model in transformers' format."""


class ConceptSpec(Section):
    per_class: int = Field(15, ge=1, le=256)
    """How many concepts to look for in each class."""
    segmenter: Literal["sam2", "sam2-meta", "slic"] = "sam2"
    """Our SAM2 generator, Meta's own (slow; needs the `sam2` package), or superpixels."""
    quality: Literal["fast", "fine", "exact"] = "fast"
    """For `sam2`: speed against recall. `exact` gives the masks of Meta's generator."""
    filter: Literal["none", "class"] = "none"
    """`class` keeps only segments that look like their image's class, and so drops stamps and backgrounds."""
    images_per_class: Count = 100
    """The most training images of a class that a site segments."""
    isolate: Literal["crop", "black"] = "crop"
    """Show a segment on the mean colour and cropped to its box, or on black and uncropped."""
    embed_size: int = Field(112, ge=28, le=518, multiple_of=14)
    """The side of the embedder's input in pixels."""
    restarts: int = Field(3, ge=1, le=32)
    """How many k-means starts to run side by side. Each class keeps its tightest."""
    curated: int = Field(40, ge=2, le=10_000)
    """How many segments nearest a centroid stand for the concept at each site."""
    layer: str | None = None
    """Where CAVs live. By default `layer3` in a ResNet, `Mixed_7a` in Inception and `block2` in `small_cnn`."""
    cav: Literal["averaged"] = "averaged"
    """How the sites' CAVs are combined: their mean, weighted by curated segments."""
    models: ConceptModels = ConceptModels()


class Spec(Section):
    dataset: DatasetName
    """A name that each site maps to its own files."""
    classes: Annotated[list[str], Field(min_length=2)] | None = None
    """The classes to use. By default, every class that any site has."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the initial weights, the order of images, the sampling of sites and the k-means starts."""
    model: ModelSpec = ModelSpec()
    participation: Participation = Participation()
    train: TrainSpec | None = None
    concepts: ConceptSpec | None = None

    @model_validator(mode="after")
    def _has_a_model_worth_explaining(self) -> Self:
        if self.train is None and not self.model.pretrained:
            raise ConflictError("model", 'is neither pretrained nor trained. Add "train: {}" to the spec.')
        if self.train is not None and self.model.outputs:
            raise ConflictError("model.outputs", "is for a model used as it is. Remove it, or remove spec.train.")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ConflictError("classes", "names a class twice. Remove the repeat.")
        return self


class Metadata(Section):
    name: Name
    """The experiment's name, as Kubernetes allows it."""
    namespace: str | None = None
    """Kept as given."""
    labels: dict[str, str] | None = None
    """Kept as given."""
    annotations: dict[str, str] | None = None
    """Kept as given."""


class Experiment(Section):
    api_version: Literal["fedcore.dev/v1alpha1"] = "fedcore.dev/v1alpha1"
    """The version of this format."""
    kind: Literal["Experiment"] = "Experiment"
    """What the file describes."""
    metadata: Metadata
    spec: Spec

    def for_sites(self, count: int) -> Self:
        participation = self.spec.participation.model_copy(update={"sites": count})
        return self.model_copy(update={"spec": self.spec.model_copy(update={"participation": participation})})

    def as_written(self) -> dict[str, Any]:
        """With defaults filled in, under the names that users write."""
        return self.model_dump(by_alias=True, exclude_none=True)

    def as_json(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)
