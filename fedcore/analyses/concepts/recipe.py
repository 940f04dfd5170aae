"""The settings, classes and model digests that all sites must share for their embeddings to be comparable."""

from typing import Annotated

from fedcore.core.errors import InputError, listing
from fedcore.core.values import IfSet, Value
from fedcore.data.intensity import IntensityScale
from fedcore.data.manifest import Split
from fedcore.models.foundation.catalogue import digests_of
from fedcore.spec.concepts import ConceptSpec


class Recipe(Value):
    spec: ConceptSpec
    classes: list[str]
    features: int  # the embedder's width
    digests: dict[str, str]  # of the foundation models
    # Set under differential privacy for the steps without noise, which must not read the training images.
    spares_training_images: Annotated[bool, IfSet] = False
    scale: Annotated[IntensityScale | None, IfSet] = None  # the model's, for images of more than 8 bits

    @property
    def splits(self) -> tuple[Split, ...]:
        """The splits whose images are segmented."""
        return ("val", "test") if self.spares_training_images else ("train",)

    @property
    def class_prompts(self) -> list[str]:
        return [name.replace("_", " ") for name in self.classes]

    def check_models(self) -> None:
        if differing := [name for name, digest in digests_of(self.spec).items() if digest != self.digests.get(name)]:
            raise InputError(f"Its copy of {listing(differing)} differs from the other sites'. Give it the same files.")
