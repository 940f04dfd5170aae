"""A whole run on 16-bit images, at sites with the deployed policy."""

import numpy as np
import pytest
from PIL import Image

from fedcore import api
from fedcore.data.intensity import DeepImage
from fedcore.data.scanning import scan
from fedcore.runs.folder import read_model, write_run_folder
from tests.concepts.conftest import _plugins  # noqa: F401
from tests.concepts.tiles import PLUGINS
from tests.harness import asynchronous
from tests.privacy.hubs import hub_of, masked, on_a_hub, run_at, unmasked


def write_slices(folder, seed):
    """The classes differ only by 500 units, which a stretch of each image would hide. One pixel is saturated."""
    random = np.random.default_rng(seed)
    for split, count in (("train", 16), ("val", 4), ("test", 6)):
        for name, level in (("fat", 1000), ("bone", 1500)):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                values = random.integers(level, level + 241, (32, 32), np.uint16)
                values[0, 0] = 65535
                Image.fromarray(values).save(folder / split / name / f"{number}.png")
    return folder


@pytest.mark.usefixtures("_plugins")
@asynchronous
async def test_a_run_learns_absolute_values_and_everything_sees_the_same_pixels(nats_server, tmp_path, monkeypatch):
    scales, as_rgb = [], DeepImage.as_rgb
    sites = {name: write_slices(tmp_path / name, seed) for seed, name in enumerate("abc")}
    experiment = on_a_hub(
        sites,
        train={"rounds": 3, "localEpochs": 4, "batchSize": 8},
        monitor={"probeImages": 4},
        concepts=PLUGINS | {"perClass": 2, "restarts": 1, "cav": "averaged"},
    )
    scanned = {folder: scan(folder) for folder in sites.values()}  # scanning comes before any scale
    monkeypatch.setattr("fedcore.site.data_seal.scan", lambda spec, *_, **__: scanned[spec.path])
    monkeypatch.setattr(DeepImage, "as_rgb", lambda image, scale=None: scales.append(scale) or as_rgb(image, scale))
    async with hub_of(nats_server, tmp_path, sites) as bed:
        results = await run_at(bed, experiment)
        assert "CountIntensities" in masked(bed) - unmasked(bed)
    write_run_folder(results, out := tmp_path / "out")
    run, scale = api.Run(out), read_model(out).card.framing.scale
    assert [scale.low, scale.high] == pytest.approx([1000, 1740], abs=4)
    assert run.summary["test"]["accuracy"] == 1

    image = Image.open(file := sites["a"] / "test/bone/0.png")
    by_hand = np.rint((np.asarray(image) - scale.low) * 255 / (scale.high - scale.low)).clip(0, 255).astype(np.uint8)
    expected, *others = run.predict([by_hand, file, image, np.asarray(image, np.float32)])
    assert expected.label == "bone"
    for found in (*others, *run.explain(file)):
        assert found.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
    assert set(scales) == {scale}
    assert run.summary["concepts"]
