"""A curious hub matches all that it stores and receives against candidate photographs, to find the sites' patients."""

import msgpack
import numpy as np
import pytest
from PIL import Image
from scipy.optimize import nnls
from scipy.stats import hypergeom

from fedcore.analyses.provenance.integrated_gradients import Tolerance, WeightPath
from fedcore.analyses.provenance.rankings import AttributionTarget, preference
from fedcore.bus.blobs import Blobs
from fedcore.models.networks import network_of
from fedcore.privacy.secagg.fixed_point import UNIT
from tests.harness import asynchronous
from tests.privacy.hubs import hub_of, on_a_hub, run_at

CLASSES, SITES, SIDE = ["cat", "dog"], "abc", 32
STRANGERS = 80  # of whom the model mistakes about half, as it does the patients


def photographs(random, count):
    """Each is a pattern of its own. Its label is a coin's toss, so the model is often wrong."""
    return random.integers(0, 256, (count, 4, 4, 3), np.uint8).repeat(SIDE // 4, axis=1).repeat(SIDE // 4, axis=2)


def write_site(folder, random):
    """Writes a site's photographs, and returns those for validation, by label."""
    written = {}
    for split, count in {"train": 12, "val": 6, "test": 3}.items():
        for name in CLASSES:
            (folder / split / name).mkdir(parents=True)
            written[split, name] = photographs(random, count)
            for number, pixels in enumerate(written[split, name]):
                Image.fromarray(pixels).save(folder / split / name / f"{number}.png")
    return [written["val", name] for name in CLASSES]


@pytest.fixture
def stored(monkeypatch):
    """Every value that anyone puts on the broker: tasks, replies and the journal's results, deleted later or not."""
    values, put = [], Blobs.put

    async def recording(self, scope, encoded, *more):
        def array(code, packed):
            dtype, shape, content = msgpack.unpackb(packed)
            content = encoded.buffers[content] if isinstance(content, str) else content
            return np.frombuffer(bytes(content), dtype).reshape(shape)

        values.append(msgpack.unpackb(encoded.body, ext_hook=array))
        return await put(self, scope, encoded, *more)

    monkeypatch.setattr(Blobs, "put", recording)
    return values


def vectors_in(value, layout):
    """All that has the shape of a gradient: rows, sets of tensors, and a secure sum's words read as if unmasked."""
    if isinstance(value, np.ndarray):
        numbers = value.ravel() / (UNIT if value.dtype.kind == "i" else 1)
        rows, spare = divmod(numbers.size, layout.size)
        for start in range(min(spare, 16) + 1) if rows else ():  # counts may come first
            yield from numbers[start : start + rows * layout.size].reshape(rows, -1)
    elif isinstance(value, dict) and value.keys() >= layout.parameters.keys():
        if all(isinstance(tensor, np.ndarray) for tensor in value.values()):
            yield layout.vector({name: np.zeros(shape) for name, shape in layout.statistics.items()} | value)
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from vectors_in(part, layout)


def suspicion_of(gradients, vectors):
    """Each vector is fitted as a positive sum of the candidates' gradients. Those that fit closely count most."""
    basis, triangle = np.linalg.qr(gradients.T)
    suspicion = np.zeros(len(gradients))
    for vector in (vector / length for vector in vectors if (length := np.linalg.norm(vector))):
        weights, _ = nnls(triangle, basis.T @ vector)
        unexplained = np.linalg.norm(weights @ gradients - vector)
        suspicion = np.maximum(suspicion, weights / (weights.max() or 1) * (1 - unexplained) / unexplained)
    return suspicion


@pytest.mark.parametrize("consent", [[], ["gradients"]], ids=["by default", "with consent"])
@asynchronous
async def test_the_hub_picks_out_patients_only_if_their_sites_consent_to_gradients(
    nats_server, tmp_path, stored, consent
):
    random, sites = np.random.default_rng(0), {site: tmp_path / "data" / site for site in SITES}
    patients = np.concatenate([write_site(folder, random) for folder in sites.values()], axis=1)
    experiment = on_a_hub(sites, train={"rounds": 2, "localEpochs": 1}, provenance={})
    async with hub_of(nats_server, tmp_path, sites, dict.fromkeys(SITES, consent)) as bed:
        results = await run_at(bed, experiment)

    # The candidates are photographs that the model gets wrong, so being a mistake does not give a patient away.
    model, whole = results.model, results.provenance.whole_run
    network, line, gradients, is_patient = network_of(model), WeightPath(model, whole.weights, whole.layout), [], []
    for label, own in enumerate(patients):
        candidates = np.concatenate([own, photographs(random, STRANGERS)])
        for row in np.flatnonzero(network.logits(candidates).argmax(axis=1) != label):
            question = AttributionTarget(candidates[row : row + 1], preference(model.card, 1 - label, over=label)[None])
            gradients.append(line.mean_gradient(question, Tolerance(share=0.05, logits=0.05, max_steps=32)).gradient)
            is_patient.append(row < len(own))
    vectors = list(vectors_in(stored, whole.layout))
    suspicion, is_patient = suspicion_of(np.array(gradients, float), vectors), np.array(is_patient)

    wanted = is_patient.sum()
    order = np.lexsort((random.random(len(suspicion)), -suspicion))
    found = is_patient[order[:wanted]].sum()
    chance = hypergeom.sf(found - 1, len(is_patient), wanted, wanted)
    print(f"{found} of {wanted} patients among {len(is_patient)} candidates: p = {chance:.2g}")
    assert wanted >= 12
    assert vectors
    assert chance < 1e-6 if consent else chance > 0.01
