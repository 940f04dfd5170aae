"""An example's descriptor does not depend on the batch that it is computed in."""

import numpy as np
import pytest

from fedcore.analyses.drift.descriptors import Describer
from fedcore.analyses.drift.reference import MAX_WIDTH, MIN_VARIANCE
from fedcore.analyses.drift.tasks import described
from tests.sites import model_of, site_with


@pytest.mark.parametrize("name", ["small_cnn", "mobilenetv3_large", "hvr18"])
def test_batches_give_each_image_the_descriptor_that_it_has_alone(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fedcore.models.networks.PIXELS_PER_BATCH", 3 * 64**2)
    data, model = site_with(tmp_path, val={"cat": 3, "dog": 2}).data, model_of(name, imageSize=64)
    examples, describe, done = data.examples("val"), Describer(model), []
    together = described(model, data, examples, MAX_WIDTH, lambda count, _: done.append(count))
    alone = [describe(data.prepared(example, model.card.preparation)) for example in examples]
    assert done == [0, 3]
    np.testing.assert_allclose(together, alone, atol=MIN_VARIANCE**0.5 / 3)  # less than a reference can resolve
