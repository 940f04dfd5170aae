"""The monitor's tasks: a site explains the model on its probe images, a fixed sample of its validation split."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Annotated, ClassVar, Self

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from fedcore.analyses.attribution.base import saliency_maps
from fedcore.core.values import Array, IfSet, Jpeg, Value
from fedcore.data.manifest import Example
from fedcore.data.raster import picture_of, plane_of
from fedcore.data.readers.images import jpeg
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.protocol.site import Site, staged
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task
from fedcore.spec.experiment import MAX_PROBED, MonitorSpec

COLOUR_MAP = "inferno"  # its lightness rises steadily, so it reads the same in grey and with any colour vision
MAX_SHOWN = 4  # how many of a site's probe images get thumbnails
THUMBNAIL_SIZE = (128, 128)  # pixels
Total = Annotated[float, Bounds(0, 2 * MAX_PROBED)]


class ProbeSums(Value):
    """Sums of the deletion scores and of the drift over a site's probe images."""

    images: Annotated[int, Bounds(1, MAX_PROBED, are_groups=True)]
    area: Total
    area_squared: Total
    faithfulness: Annotated[float, Bounds(-MAX_PROBED, MAX_PROBED)]
    faithfulness_squared: Total
    compared: Annotated[int, Bounds(0, MAX_PROBED)]  # images that also have a map from an earlier round
    drift: Total  # 1 less the correlation between the two maps

    @classmethod
    def of(cls, area: np.ndarray, faithfulness: np.ndarray, drift: np.ndarray) -> Self:
        return cls(
            images=len(area),
            area=area.sum(),
            area_squared=area @ area,
            faithfulness=faithfulness.sum(),
            faithfulness_squared=faithfulness @ faithfulness,
            compared=len(drift),
            drift=drift.sum(),
        )


class Frame(Value):
    """One round's predicted classes and maps, for the probe images that may be shown."""

    labels: list[int]  # predicted
    maps: Array


@staged("Maps")
class Maps(Value):
    """The saliency maps that a site keeps between rounds. They stay at the site."""

    latest: Array  # (probe images, side, side)
    frames: dict[str, Frame]  # of the images that may be shown, by round


@task("Probe")
class Probe(Task[ProbeSums]):
    """Attribution and deletion on the site's probe images. Seven numbers leave."""

    work: ClassVar[str] = "monitor"
    model: Classifier
    layer: str  # empty for a method that needs none
    images: int
    steps: int
    round: int | None  # None for a model that is not the run's own, whose maps are not kept
    method: Annotated[str | None, IfSet] = None

    def run(self, site: Site) -> ProbeSums:
        from fedcore.analyses.attribution.deletion import deletion
        from fedcore.models.networks import network_of

        card, network = self.model.card, network_of(self.model)
        examples = probe_of(site, card, self.images)
        cropped = (site.data.prepared(example, card.imaging) for example in examples)
        images = site.data.stored(["probe", len(examples)], len(examples), cropped)

        def digests() -> Iterator[str]:
            for done, example in enumerate(examples):
                site.progress(done, len(examples))
                yield example.digest

        saliency = saliency_maps(network, images, MonitorSpec(method=self.method, layer=self.layer))
        scores = deletion(network, images, saliency, self.steps, digests())
        earlier = site.state.recall(Maps)
        if self.round is not None:
            frame = Frame(labels=saliency.labels[:MAX_SHOWN].tolist(), maps=saliency.maps[:MAX_SHOWN])
            frames = (earlier.frames if earlier else {}) | {str(self.round): frame}
            site.state.stage(Maps(latest=saliency.maps, frames=frames))
        return ProbeSums.of(*scores, drift_between(earlier.latest, saliency.maps) if earlier else np.empty(0))

    def zero(self) -> ProbeSums:
        return ProbeSums.of(*np.empty((3, 0)))


class Strip(Value):
    """A probe image's thumbnail, and its heatmaps over the rounds."""

    label: str
    image: Jpeg
    heatmaps: list[tuple[int, str, Jpeg]] = Field(max_length=100)  # a round, the class predicted in it, and its picture


class Strips(Value):
    strips: list[Strip] = Field(max_length=MAX_SHOWN)


@task("ShowProbe")
class ShowProbe(Task[Strips]):
    """Thumbnails of a few probe images, with their heatmaps in some rounds, leave where the site's policy allows it."""

    work: ClassVar[str] = "thumbnails"
    allow_unmasked: ClassVar[bool] = True
    card: ModelConfig
    images: int
    rounds: list[int]

    def run(self, site: Site) -> Strips:
        maps, classes, strips = site.state.recall(Maps), self.card.classes, []
        frames = {number: maps.frames[str(number)] for number in self.rounds if maps and str(number) in maps.frames}
        for index, example in enumerate(probe_of(site, self.card, self.images)[:MAX_SHOWN]):
            prepared, heatmaps = site.data.prepared(example, self.card.imaging), []
            for number, frame in frames.items():
                plane, heat = hottest_plane(prepared, frame.maps[index])
                heatmaps.append(
                    (number, classes[frame.labels[index]], jpeg(overlaid(np.asarray(_thumbnail(plane)), heat)))
                )
            image = _thumbnail(plane if frames else picture_of(prepared))
            strips.append(Strip(label=example.label, image=jpeg(image), heatmaps=heatmaps))
        return Strips(strips=strips)


def probe_of(site: Site, card: ModelConfig, images: int) -> list[Example]:
    """A fixed sample of the validation images, drawn round-robin from the classes so that rare ones are included."""
    turns = zip_longest(*site.data.by_class(card.classes, "val"))
    return site.sample([example for turn in turns for example in turn if example], images)


def drift_between(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """1 less the correlation of each image's two maps: 0 if unchanged, 2 if reversed, and 1 if either is flat."""
    centred = (maps - maps.mean(axis=tuple(range(1, maps.ndim)), keepdims=True) for maps in (before, after))
    old, new = (maps.reshape(len(maps), -1).astype(float) for maps in centred)
    norms = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
    return (1 - (old * new).sum(axis=1) / np.where(norms > 0, norms, 1)).clip(0, 2)


def hottest_plane(prepared: np.ndarray, saliency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A 2D picture of an input, and its map. For a volume, both are the axial slice through the hottest cell."""
    if saliency.ndim == 2:
        return picture_of(prepared), saliency
    level = int(saliency.max(axis=(0, 1)).argmax())
    return picture_of(prepared, int((level + 0.5) * prepared.shape[2] / saliency.shape[2])), plane_of(saliency, level)


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    return ImageOps.contain(Image.fromarray(pixels), THUMBNAIL_SIZE)


def overlaid(pixels: np.ndarray, saliency: np.ndarray, window: tuple[int, int, int, int] | None = None) -> Image.Image:
    """Draws a saliency map over a grey copy of its image. What lies outside the model's `window` is darkened."""
    from matplotlib import colormaps

    left, top, right, bottom = window or (0, 0, pixels.shape[1], pixels.shape[0])
    heat = np.maximum(saliency, 0) / (saliency.max() if saliency.max() > 0 else 1)
    resized = Image.fromarray(heat.astype(np.float32)).resize((right - left, bottom - top), Image.Resampling.BICUBIC)
    heat, grey = np.asarray(resized).clip(0, 1), Image.fromarray(pixels).convert("L").convert("RGB")
    colours = Image.fromarray(colormaps[COLOUR_MAP](0.15 + 0.8 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray((150 * heat**0.5).astype(np.uint8))
    shown = grey.point(lambda value: value // 3)
    shown.paste(Image.composite(colours, grey.crop((left, top, right, bottom)), opacity), (left, top))
    return shown
