"""The Experiment's `concepts` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from fedcore.spec.sections import ConflictError, Count, Matching, Section

MAX_PER_CLASS = 256
HUGGING_FACE_NAME, PLUGIN = r"\w[\w.-]*/\w[\w.-]*", r"plugin:\w[\w.-]*"
HOW_TO_NAME = "Give a model's name as OWNER/NAME. For a local copy in FOLDER/OWNER/NAME, set FEDCORE_MODELS=FOLDER."


def _count_or_auto(given: object) -> int | str:
    if given == "auto":
        return "auto"
    if not (str(given).isdecimal() and 1 <= int(str(given)[:9]) <= MAX_PER_CLASS):
        raise ValueError(f'must be a whole number from 1 to {MAX_PER_CLASS}, or "auto", not "{given!s:.60}".')
    return int(str(given))


PerClass = Annotated[
    int | Literal["auto"],
    PlainValidator(_count_or_auto),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "minimum": 1, "maximum": MAX_PER_CLASS, "pattern": "^auto$"}),
]
HuggingFaceName = Annotated[str, Matching(HUGGING_FACE_NAME, HOW_TO_NAME)]
Folder = Annotated[str, Matching(r"[^/\\]{1,100}", "Give a name of up to 100 characters, not a path.")]
Words = Annotated[str, Matching(r".{1,200}", "Give one line of up to 200 characters.")]


class ConceptModels(Section):
    segmenter: HuggingFaceName = "facebook/sam2.1-hiera-tiny"
    """A SAM 2.1 model in transformers' format."""
    image_text: HuggingFaceName = "google/siglip-base-patch16-224"
    """For names, prompts and `filter: class`: SigLIP in transformers' format, or CLIP in open_clip's."""
    embedder: Annotated[str, Matching(f"({HUGGING_FACE_NAME}|{PLUGIN})", HOW_TO_NAME)] = "facebook/dinov2-small"
    """A DINOv2 model in transformers' format, or `plugin:NAME`."""


class OwnConcept(Section):
    name: Folder
    """Without a `prompt`, its examples are the images in `_concepts/NAME/` of the sites' data."""
    prompt: Words | None = None
    """Its examples are the segments that best fit these words, such as "a ruler"."""
    against: Folder | None = None
    """A folder of counter-examples in `_concepts/`. By default the sites' training images serve."""
    classes: Annotated[tuple[str, ...], Field(min_length=1, max_length=1000)] | None = None
    """The classes to score it for. By default, all."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.name.isdecimal():
            raise ConflictError("name", "is a number, as the concepts that are found have. Use a word.")
        if self.against and self.prompt:
            raise ConflictError("against", 'is for a folder of examples. Remove it, or remove "prompt".')
        if self.against == self.name:
            raise ConflictError("against", "is the concept's own folder. Name another, or remove it.")
        return self


class ConceptSpec(Section):
    per_class: PerClass = 15
    """How many concepts to look for in each class. `auto` takes the number with the best silhouette."""
    segmenter: Annotated[
        str,
        Matching(
            f"(sam2|sam2-meta|patches|slic|{PLUGIN})", "Choose from: sam2, sam2-meta, patches, slic, plugin:NAME."
        ),
    ] = "sam2"
    """`sam2`, our generator; `sam2-meta`, Meta's (slow; needs the `sam2` package); `patches`, the embedder's
    patches that look alike (quick, and suited to medical images); `slic`; or `plugin:NAME`."""
    quality: Literal["fast", "fine", "exact"] = "fast"
    """For `sam2`: speed against recall. `exact` gives the masks of Meta's generator."""
    points_per_side: int | None = Field(None, ge=1, le=128)
    """For `sam2`: prompt on all of this grid, not at the quality's own points. A coarse one misses small things."""
    filter: Annotated[str, Matching(f"(none|class|{PLUGIN})", "Choose from: none, class, plugin:NAME.")] = "none"
    """`class` keeps only segments that look like their class, and so drops stamps and backgrounds. Or `plugin:NAME`."""
    images_per_class: Count = 100
    """The maximum number of training images per class that a site segments."""
    test_images_per_class: int | None = Field(None, ge=0, le=1_000_000)
    """The maximum number of test images per class, for completeness. By default a quarter of `imagesPerClass`; 0 leaves
    completeness out."""
    isolate: Literal["crop", "black"] = "crop"
    """Show a segment on the mean colour and cropped to its box, or on black and uncropped."""
    embed_size: int = Field(112, ge=28, le=518, multiple_of=14)
    """The side of the embedder's input in pixels."""
    restarts: int = Field(3, ge=1, le=32)
    """The number of k-means initialisations to run in parallel. Each class keeps the one with the lowest inertia."""
    most_per_site: Count = 1000
    """The maximum weight of one site in a concept, in segments."""
    least_sites: Count = 2
    """A concept that is found at fewer sites is flagged."""
    least_images: Count = 5
    """A concept that is found in fewer images is flagged."""
    curated: int = Field(40, ge=2, le=10_000)
    """How many segments nearest a centroid stand for the concept: in all, or with `cav: averaged` at each site."""
    layer: str | None = None
    """The layer at which CAVs are fitted. By default the stage before the last: `layer3` in a ResNet, `Mixed_7a` in
    Inception."""
    more_layers: Annotated[tuple[Words, ...], Field(max_length=32)] | None = None
    """Further layers at which to fit, score and test every concept."""
    cav: Literal["exact", "averaged"] = "exact"
    """`exact` is one federated fit that equals the pooled one. `averaged` is the weighted mean of the sites' own CAVs.
    """
    follow_every: Count | None = None
    """Also score the concepts every this many training rounds. The hub keeps each such model until the run ends."""
    named: int = Field(3, ge=0, le=1000)
    """How many of a concept's segments each site shows to the image-text model. With 0, concepts get no names."""
    vocabulary: Annotated[tuple[Words, ...], Field(min_length=2, max_length=10_000)] | None = None
    """The names to choose from. By default a built-in list for the kind of images: fundus, skin, chest or everyday."""
    own: Annotated[tuple[OwnConcept, ...], Field(max_length=256)] | None = None
    """Your own concepts, to score and test beside those that are found."""
    dictionary: str | None = None
    """An earlier run's folder, or its `dictionary.safetensors`, whose concepts keep their ids."""
    models: ConceptModels = ConceptModels()

    @property
    def tested_per_class(self) -> int:
        return -(-self.images_per_class // 4) if self.test_images_per_class is None else self.test_images_per_class

    @property
    def uses_patches(self) -> bool:
        return self.segmenter == "patches"

    @property
    def folders(self) -> list[str]:
        """The folders of the user's examples and counter-examples."""
        return sorted({name for own in self.own or () if not own.prompt for name in (own.name, own.against) if name})

    @property
    def models_used(self) -> list[str]:
        plugins = [name for name in (self.segmenter, self.filter) if name.startswith("plugin:")]
        segmenter = [self.models.segmenter] * self.segmenter.startswith("sam2")
        image_text = [self.models.image_text] * bool(self.named or self.reads_every_segment)
        return [self.models.embedder, *segmenter, *image_text, *plugins]

    @property
    def reads_every_segment(self) -> bool:
        """Whether the image-text model must embed every segment."""
        return self.filter == "class" or any(concept.prompt for concept in self.own or ())

    @model_validator(mode="after")
    def _has_no_setting_that_would_be_ignored(self) -> Self:
        self.refuse_unless(self.segmenter == "sam2", "segmenter: sam2", "points_per_side")
        self.refuse_unless(not self.uses_patches, "segmenter: sam2", "embed_size")
        if self.uses_patches and self.models.embedder.startswith("plugin:"):
            raise ConflictError("segmenter", 'is "patches", which needs a DINOv2 model as models.embedder.')
        self.refuse_unless(self.named > 0, "named: 1", "vocabulary")
        if len({concept.name for concept in self.own or ()}) < len(self.own or ()):
            raise ConflictError("own", "names a concept twice. Remove the repeat.")
        return self
