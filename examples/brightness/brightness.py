"""Is the model as good on dark images as on bright ones?"""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.plugin import GROUPS, Analysis, Array, Classifier, Federation, Site, Table, Task, Value, answers, task


class ConfusionStats(Value):
    images: Annotated[Array, GROUPS]  # (bands,). GROUPS lets a site check each against its leastGroup.
    right: Array


@task
class TallyByBrightness(Task[ConfusionStats]):
    """Two counts for each band of brightness leave."""

    model: Classifier
    bands: int

    def run(self, site: Site) -> ConfusionStats:
        tally = self.zero()
        for image, label, logits in answers(self.model, site):
            band = int(np.mean(np.asarray(image)) / 256 * self.bands)
            tally.images[band] += 1
            tally.right[band] += logits.argmax() == label
        too_few = tally.images < site.least_group
        tally.images[too_few] = tally.right[too_few] = 0
        return tally

    def zero(self) -> ConfusionStats:
        return ConfusionStats(images=np.zeros(self.bands, np.int64), right=np.zeros(self.bands, np.int64))


class Brightness(Analysis):
    bands: int = Field(4, ge=2, le=32)

    async def run(self, fed: Federation, model: Classifier) -> Table:
        total = await fed.sum("tally", TallyByBrightness(model=model, bands=self.bands))
        accuracy = {
            f"{band / self.bands:.0%} to {(band + 1) / self.bands:.0%}": (images, total.right[band] / images)
            for band, images in enumerate(total.images)
            if images
        }
        weak = [band for band, (images, share) in accuracy.items() if images >= 20 and share < 0.5]
        return Table(
            title="Accuracy by brightness",
            columns=["Brightness", "Test images", "Accuracy"],
            rows=[[band, *figures] for band, figures in accuracy.items()],
            findings=[f"The model gets most images of {band} brightness wrong." for band in weak],
        )
