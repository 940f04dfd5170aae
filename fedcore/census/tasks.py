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
    other_classes: list[str]  # that the run does not have
    has_texts: bool = False

    def count(self, split: Split) -> int:
        return sum(self.images.get(split, {}).values())


@task
class CountImages(Task[Holdings]):
    """Class names and counts leave."""

    classes: list[str] | None = None  # once they are agreed

    def run(self, site: Site) -> Holdings:
        manifest = site.data.manifest
        held = {example.label for example in manifest.examples}
        others = held - set(self.classes or held)
        images = {
            split: dict(Counter(example.label for example in site.data.examples(split) if example.label not in others))
            for split in SPLITS
        }
        return Holdings(
            images=images,
            empty_classes=manifest.empty_classes,
            skipped=len(manifest.skipped),
            other_classes=sorted(others),
            has_texts=manifest.has_texts,
        )
