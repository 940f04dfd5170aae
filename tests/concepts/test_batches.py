"""A GPU segments and embeds several images together. Here the CPU is made to do the same."""

import shutil

import numpy as np
import pytest

from fedcore.analyses.concepts.segmentation.extraction import Extractor
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.scanning import scan
from fedcore.models.devices import best_device
from fedcore.models.foundation import catalogue, dinov2
from tests.harness import experiment_of


@pytest.fixture(scope="module")
def data(real_data, tmp_path_factory):
    (photos := (folder := tmp_path_factory.mktemp("site")) / "photos/church").mkdir(parents=True)
    for path in sorted((real_data / "imagenet-nette5/church").iterdir())[:3]:
        shutil.copy(path, photos)
    freeze(scan(photos.parent), folder)
    return Dataset(folder)


def test_images_that_are_embedded_together_get_their_own_vectors_whatever_their_company(data, tmp_path, monkeypatch):
    spec, examples = (
        experiment_of(concepts={"segmenter": "slic", "embedSize": 28}).spec.concepts,
        data.manifest.examples,
    )
    sizes, outputs = [], dinov2.Embedder._outputs
    monkeypatch.setattr(dinov2.Embedder, "_outputs", lambda self, some: sizes.append(len(some)) or outputs(self, some))

    def embedded(name, some, at_once):
        monkeypatch.setitem(catalogue.AT_ONCE, best_device().type, at_once)
        extractor, cache = Extractor(spec, "float32"), Cache(tmp_path / name)
        return [extractor.embeddings(one, data, cache) for one in extractor.extracted(some, data, cache)]

    alone = embedded("alone", examples, at_once=1)
    sizes.clear()
    together = embedded("together", examples, at_once=3)
    assert sizes == [dinov2.BATCH] * -(-sum(map(len, alone)) // dinov2.BATCH)
    for expected, found in zip(alone, together, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.array_equal(embedded("last", examples[2:], at_once=3)[0], together[2])
