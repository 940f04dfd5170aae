from collections import Counter

from pydantic import NonNegativeInt

from fedcore.bus.values import Value
from fedcore.data.manifest import SPLITS, Split
from fedcore.federation.site import Site
from fedcore.federation.tasks import Task, task


class Holdings(Value):
    images: dict[Split, dict[str, NonNegativeInt]]  # by class
    empty_classes: list[str]
    skipped: NonNegativeInt

    def count(self, split: Split) -> int:
        return sum(self.images.get(split, {}).values())


@task
class CountImages(Task[Holdings]):
    """Class names and counts leave."""

    def run(self, site: Site) -> Holdings:
        manifest = site.data.manifest
        images = {split: dict(Counter(example.label for example in site.data.examples(split))) for split in SPLITS}
        return Holdings(images=images, empty_classes=manifest.empty_classes, skipped=len(manifest.skipped))
