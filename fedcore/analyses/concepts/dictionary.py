"""The concept dictionary: what is needed to find a run's concepts in a new image or carry them into a later run."""

import hashlib
import json
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, FiniteFloat
from safetensors import SafetensorError

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.core.errors import InputError
from fedcore.core.values import Array, Value
from fedcore.models.foundation.catalogue import embedder_among
from fedcore.models.tensor_files import read_tensor_file, write_tensor_file

FORMAT, FILE = 1, "dictionary.safetensors"
MAX_BYTES = 2**30


class Dictionary(Value):
    """A run's discovered concepts, with their centroids, CAVs, ids and names. Each concept is one row."""

    recipe: Recipe
    layer: str
    centres: Centres
    cavs: Array  # (concepts, channels)
    ids: list[str]  # CLASS/N
    own_cavs: Array | None = None  # of the user's own concepts, in their order
    names: dict[str, str] = Field(default_factory=dict)  # by id, from the vocabulary
    renamed: dict[str, str] = Field(default_factory=dict)  # by users. These pass to later versions.
    scores: dict[str, FiniteFloat] = Field(default_factory=dict)  # TCAV
    retired: list[str] = Field(default_factory=list)  # ids that are never given again
    ancestors: list[str] = Field(default_factory=list)  # the `fingerprint` of each earlier version, oldest first

    @property
    def version(self) -> int:
        return 1 + len(self.ancestors)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.ids).encode() + self.centres.centroids.tobytes()).hexdigest()[:16]

    @property
    def space(self) -> dict[str, object]:
        """The settings that define the embedding space. Centroids are comparable only where these are equal."""
        spec = self.recipe.spec
        embedder = embedder_among(self.recipe.digests, spec)
        views = {"segmenter": spec.uses_patches, "embedSize": spec.embed_size, "isolate": spec.isolate}
        return {"models.embedder": embedder, **views}

    def name_of(self, concept: str) -> str | None:
        return self.renamed.get(concept) or self.names.get(concept)

    def of_class(self, name: str) -> list[int]:
        """The rows of a class's concepts."""
        return [row for row, label in enumerate(self.centres.classes) if self.recipe.classes[label] == name]

    def next_number(self, name: str) -> int:
        """The number for a class's next new concept. Those of retired concepts are not used again."""
        parts = (concept.rpartition("/") for concept in (*self.ids, *self.retired))
        return 1 + max((int(number) for label, _, number in parts if label == name), default=0)

    def save(self, path: Path) -> None:
        metadata = {
            "format": FORMAT,
            "classes": self.recipe.classes,
            "settings": self.recipe.spec.model_dump(by_alias=True, exclude_none=True),
            "digests": self.recipe.digests,
            **self.model_dump(exclude={"recipe", "centres", "cavs", "own_cavs"}),
        }
        arrays = {"centroids": self.centres.centroids, "classes": self.centres.classes, "cavs": self.cavs}
        arrays |= {} if self.own_cavs is None else {"ownCavs": self.own_cavs}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_tensor_file(path, arrays, metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Loads the file at `path`, or the one in that run folder."""
        return cls.parse(_content(path), str(path))

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        try:
            arrays, metadata = read_tensor_file(content, name, FORMAT)
            centres = Centres(centroids=arrays["centroids"], classes=arrays["classes"])
            (_, features), classes = centres.centroids.shape, metadata.pop("classes")
            recipe = Recipe(
                spec=metadata.pop("settings"), classes=classes, features=features, digests=metadata.pop("digests")
            )
            found = cls(recipe=recipe, centres=centres, cavs=arrays["cavs"], own_cavs=arrays.get("ownCavs"), **metadata)
            if found._is_consistent():
                return found
        except (SafetensorError, ValueError, LookupError, TypeError, AttributeError):
            pass
        raise InputError(f"{name} is damaged, or is not a concept dictionary. Give a run's folder or its {FILE}.")

    def _is_consistent(self) -> bool:
        centres, numbers = self.centres, [concept.rpartition("/")[2] for concept in (*self.ids, *self.retired)]
        labels = [concept.rpartition("/")[0] for concept in self.ids]
        return bool(
            0 < len(set(self.ids)) == len(self.ids) == len(centres.centroids) == len(self.cavs)
            and labels == [self.recipe.classes[n] for n in centres.classes]
            and all(number.isdecimal() and len(number) < 10 for number in numbers)
            and self.cavs.ndim == 2
            and np.isfinite(centres.centroids).all()
            and np.isfinite(self.cavs).all()
        )


def dictionary_file(path: Path) -> bytes:
    """The bytes of a dictionary's file, once they have been validated."""
    Dictionary.parse(content := _content(path), str(path))
    return content


def _content(path: Path) -> bytes:
    if not (file := path / FILE if path.is_dir() else path).is_file():
        raise InputError(f'There is no {file}. Give the folder of a finished run that had "concepts" in its spec.')
    with file.open("rb") as stream:
        return stream.read(MAX_BYTES)
