"""All that passes between the sites and the broker in a whole run, recorded on the wire."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from fedcore.pipeline.conduct import conduct
from fedcore.site.policy import SIMULATION_POLICY
from tests.concepts.tiles import PLUGINS, write_tiles
from tests.harness import asynchronous, experiment_of, federation
from tests.links import Proxy
from tests.privacy.conftest import PALETTES
from tests.privacy.hubs import BOTH, deployed

NAME = "patient-zq"
SPEC = {
    "model": {"name": "small_cnn", "imageSize": 32},
    "train": {"rounds": 1, "localEpochs": 1},
    "monitor": {"probeImages": 4},
    "concepts": PLUGINS | {"perClass": 6, "restarts": 1, "curated": 12},
    "provenance": {"sampleSize": 1},
}


def write_patients(folder, seed):
    """Each image has a grain of its own, so that a few of its pixels identify it."""
    random = np.random.default_rng(seed)
    for path in sorted(write_tiles(folder, PALETTES, 30, seed).glob("*/*.png")):
        pixels = np.asarray(Image.open(path)) ^ random.integers(0, 16, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(path.with_name(f"{NAME}-{path.name}"))
        path.unlink()
    (folder / "cat" / f"{NAME}-broken.png").write_bytes(b"no image")
    return folder


def leaks_in(traffic, folders):
    found = {
        name
        for name, mark in {"JPEG": b"JFIF\0", "PNG": b"\x89PNG\r\n", "name": NAME.encode()}.items()
        if mark in traffic
    }
    marks = {}
    for path in (path for folder in folders for path in folder.glob("*/*[0-9].png")):
        row, digest = np.asarray(Image.open(path))[16], hashlib.sha256(path.read_bytes())
        for run in (row[8:14].ravel(), row[8:24, 0]):  # interleaved, and by plane
            marks |= {form.tobytes()[:16]: "pixels" for form in (run, np.float32(run), np.float32(run) / 255)}
        marks |= {digest.digest()[:16]: "digest", digest.hexdigest()[:16].encode(): "digest"}
    starts = np.array([np.frombuffer(mark[:8], "<u8")[0] for mark in marks])
    for shift in range(8):
        words = np.frombuffer(traffic, "<u8", (len(traffic) - shift) // 8, shift)
        hits = (8 * index + shift for index in np.flatnonzero(np.isin(words, starts)))
        found |= {marks[piece] for at in hits if (piece := traffic[at : at + 16]) in marks}
    return found | {"path" for folder in folders if str(folder).encode() in traffic}


@pytest.mark.usefixtures("_plugins")
@pytest.mark.parametrize(
    ("policy", "leaks"), [(deployed(*BOTH), set()), (SIMULATION_POLICY, {"JPEG"})], ids=["default", "thumbnails"]
)
@asynchronous
async def test_no_pixel_and_no_file_name_is_in_a_whole_runs_traffic(nats_server, tmp_path, policy, leaks):
    sites = {site: write_patients(tmp_path / "data" / site, seed) for seed, site in enumerate("ab")}
    experiment = experiment_of(**SPEC).for_sites(2)
    async with federation(nats_server, tmp_path, sites, started=[]) as bed, Proxy(bed.deployment.logins.port) as wire:
        wire.recorded, logins = [], bed.deployment.logins.sites
        for site in sites:
            logins[site] = logins[site].model_copy(update={"url": f"nats://127.0.0.1:{wire.port}"})
            await bed.start(site, policy=policy)
        results = await conduct(bed.coordinator(experiment.spec), experiment)
        sent = [one for site in sites for one in bed.sent_by(site)]
    traffic = b"".join(wire.recorded)
    assert {"train", "evaluate", "monitor", "clusters", "concepts", "provenance"} <= {one.kind for one in sent}
    assert results.provenance.taught
    assert len(traffic) > sum(one.bytes for one in sent)
    assert leaks_in(traffic, sites.values()) == leaks

    image = np.asarray(Image.open(next(sites["a"].glob("dog/*"))))
    for planted in (image, image.transpose(2, 0, 1), np.float32(image) / 255):
        assert leaks_in(b"abc" + planted.tobytes(), sites.values()) == {"pixels"}
