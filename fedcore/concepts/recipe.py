"""What makes every site's segments comparable."""

from fedcore.bus.values import Value
from fedcore.errors import InputError, listing
from fedcore.models.catalogue import weight_files
from fedcore.models.weights import file_digest
from fedcore.spec.experiment import ConceptSpec


class Recipe(Value):
    spec: ConceptSpec
    classes: list[str]
    features: int  # the embedder's width
    digests: dict[str, str]  # of the foundation models

    def check_models(self) -> None:
        files = weight_files(self.spec)
        if differing := [name for name, path in files.items() if file_digest(path) != self.digests[name]]:
            raise InputError(f"Its copy of {listing(differing)} differs from the other sites'. Give it the same files.")
