"""Is the model as good on dark images as on bright ones?"""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.plugin import GROUPS, Analysis, Chart, Classifier, Federation, Site, Table, Task, Value, answers, task


class Tally(Value):
    images: Annotated[np.ndarray, GROUPS]  # (bands,). GROUPS lets a site check each against its leastGroup.
    right: np.ndarray


@task
class TallyByBrightness(Task[Tally]):
    """Two counts for each band of brightness leave."""

    model: Classifier
    bands: int

    def run(self, site: Site) -> Tally:
        tally = self.zero()
        for image, label, logits in answers(self.model, site):
            band = int(np.mean(np.asarray(image)) / 256 * self.bands)
            tally.images[band] += 1
            tally.right[band] += logits.argmax() == label
        too_few = tally.images < site.least_group
        tally.images[too_few] = tally.right[too_few] = 0
        return tally

    def zero(self) -> Tally:
        return Tally(images=np.zeros(self.bands, np.int64), right=np.zeros(self.bands, np.int64))


class Brightness(Analysis):
    bands: int = Field(4, ge=2, le=32)

    async def run(self, fed: Federation, model: Classifier) -> Table:
        total = await fed.sum("tally", TallyByBrightness(model=model, bands=self.bands))
        names = [f"{band / self.bands:.0%} to {(band + 1) / self.bands:.0%}" for band in range(self.bands)]
        rows = [(name, n, right / n) for name, n, right in zip(names, total.images, total.right, strict=True) if n]
        worst = sorted((share, name) for name, images, share in rows if images >= 20)[:1]
        return Table(
            title="Accuracy by brightness",
            columns=["Brightness", "Test images", "Accuracy"],
            rows=[list(row) for row in rows],
            findings=[f"Accuracy is lowest, at {share:.0%}, for a brightness of {name}." for share, name in worst],
            charts=[Chart(title="Accuracy in each band", x="Brightness", y=["Accuracy"])],
        )
