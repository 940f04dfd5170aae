"""The concept pipeline over a real bus, with real weights on real photos."""

import asyncio
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.cluster import KMeans

from fedcore.analyses.concepts.clustering import cluster, grow
from fedcore.analyses.concepts.planning import FoundationModels, NameModels
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import filled, isolated
from fedcore.analyses.concepts.tcav import examples as cav_examples
from fedcore.bus.codec import encode
from fedcore.core.errors import InputError
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.models.download import model_folder
from fedcore.pipeline.conduct import conduct
from tests import sites
from tests.harness import asynchronous, experiment_of, federation

CLASSES, OUTPUTS = ["church", "garbage_truck"], [497, 569]
WORDS = ["teapot", "wheel", "sky", "spire", "zebra", "window", "truck", "road", "tree", "violin", "building"]
CONCEPTS = {"perClass": 4, "imagesPerClass": 2, "testImagesPerClass": 0, "named": 1, "vocabulary": WORDS}
EXPERIMENT = experiment_of(model={"imageSize": 128}, concepts=CONCEPTS).for_sites(2)


@pytest.fixture(scope="module")
def folders(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for name in CLASSES:
        for number, path in enumerate(sorted((real_data / "imagenet-nette5" / name).iterdir())[:20]):
            (folder := root / "ab"[number % 2] / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
    return {site: root / site for site in "ab"}


def run(server, folder, sites, experiment=EXPERIMENT):
    async def go():
        async with federation(server, folder, sites) as bed:
            return await conduct(bed.coordinator(experiment.spec), experiment)

    return asyncio.run(go())


@pytest.fixture(scope="module")
def findings(nats_server, tmp_path_factory, folders):
    return run(nats_server, tmp_path_factory.mktemp("run"), folders).findings


def site_of(data, folder, progress=lambda done, total: None):
    freeze(scan(data), folder)
    return sites.site_at(folder, progress=progress)


@pytest.fixture
def collections(findings, folders, tmp_path):
    return [collection_of(site_of(data, tmp_path / site), findings.dictionary.recipe) for site, data in folders.items()]


@pytest.fixture(scope="module")
def resnet():
    """timm's own model and preprocessing."""
    weights = model_folder("timm/resnet18.a1_in1k") / "model.safetensors"
    model = timm.create_model("resnet18.a1_in1k", checkpoint_path=weights).eval()
    prepare = timm.data.create_transform(**{**timm.data.resolve_model_data_config(model), "input_size": 128})
    return model, lambda pixels: prepare(Image.fromarray(pixels))[None]


@asynchronous
async def test_federated_kmeans_equals_lloyd_on_the_pooled_embeddings(
    nats_server, tmp_path, folders, findings, collections
):
    recipe = findings.dictionary.recipe
    async with federation(nats_server, tmp_path, folders) as bed:
        fed = bed.coordinator()
        grown = await grow(fed, recipe, seed=0)
        # The grown start has all but settled already. Shake it, so that Lloyd has a way to go.
        shake = 0.03 * np.random.default_rng(0).normal(size=grown.centroids.shape)
        start = grown.model_copy(update={"centroids": 0.1 * grown.centroids + 0.1 * shake, "settled": False})
        end = await cluster(fed, recipe, start, seed=0)
    assert end.steps > start.steps + 1
    for label, restart in np.ndindex(start.live.shape[:2]):
        pooled = np.concatenate([c.embeddings[c.classes == label] for c in collections])
        lloyd = KMeans(4, init=start.centroids[label, restart], n_init=1, tol=0, algorithm="lloyd").fit(pooled)
        np.testing.assert_allclose(end.centroids[label, restart], lloyd.cluster_centers_, atol=1e-5, rtol=0)


def test_tcav_scores_equal_a_naive_loop_over_the_pooled_held_out_images(findings, collections, resnet):
    model, prepare = resnet
    dictionary = findings.dictionary
    for label, name in enumerate(CLASSES):
        gradients = []
        for data in (collection.site.data for collection in collections):
            for example in data.examples("val", "test", classes=[name]):
                middle = model.forward_intermediates(
                    prepare(data.image(example)), indices=[3], intermediates_only=True
                )[0]
                logit = model.forward_head(model.layer4(middle))[0, OUTPUTS[label]]
                gradients.append(torch.autograd.grad(logit, middle)[0].sum(dim=(0, 2, 3)).numpy())
        for number in np.flatnonzero(dictionary.centres.classes == label):
            cosines = np.array([g @ dictionary.cavs[number] / np.linalg.norm(g) for g in gradients])
            assert findings.concepts[number].tcav.score == pytest.approx((cosines > 0).mean())
            assert findings.concepts[number].tcav.sensitivity == pytest.approx(cosines.mean(), abs=1e-4)


@torch.no_grad()
def test_effects_equal_a_naive_loop(findings, collections, resnet):
    model, prepare = resnet
    centres, falls = findings.dictionary.centres, {concept.id: [] for concept in findings.concepts}

    def margin(pixels, label):
        logits = model(prepare(pixels))[0]
        return (logits[OUTPUTS[label]] - logits.mean()).item()

    for collection in collections:
        for rows, image, masks in collection.by_image(np.arange(len(collection.classes))):
            label, painted = collection.classes[rows[0]], {}
            for embedding, mask in zip(collection.embeddings[rows], masks, strict=True):
                own = min(
                    np.flatnonzero(centres.classes == label),
                    key=lambda n: np.linalg.norm(embedding - centres.centroids[n]),
                )
                painted.setdefault(findings.concepts[own].id, np.zeros_like(mask))[mask] = True
            for name, region in painted.items():
                falls[name].append(margin(image, label) - margin(filled(image, region), label))
    assert len(falls) == 8
    for concept in findings.concepts:
        assert sum(concept.support.values()) == len(falls[concept.id])
        assert concept.effect == pytest.approx(np.mean(falls[concept.id]), abs=1e-3)


def test_names_are_the_words_nearest_the_segments_for_siglip_itself(findings, collections):
    folder = model_folder("google/siglip-base-patch16-224")
    siglip, tokenizer = (
        transformers.SiglipModel.from_pretrained(folder),
        transformers.SiglipTokenizer.from_pretrained(folder),
    )
    words = tokenizer(
        [f"a photo of a {word}" for word in WORDS], padding="max_length", max_length=64, return_tensors="pt"
    )
    views = [[] for _ in findings.concepts]
    for collection in collections:
        for own, (rows, _) in zip(views, collection.typical(findings.dictionary.centres, 1), strict=True):
            for _, image, masks in collection.by_image(rows):
                box = Image.fromarray(image).crop(Image.fromarray(masks[0]).getbbox())
                for view in (Image.fromarray(isolated(image, masks[0], "crop")), box):
                    own.append(np.array(view.resize((224, 224), Image.BICUBIC)))
    with torch.no_grad():
        seen = siglip(words["input_ids"], torch.tensor(np.concatenate(views)).permute(0, 3, 1, 2) / 127.5 - 1)
    by_concept = (seen.image_embeds @ seen.text_embeds.T).split([len(own) for own in views])
    cosines = torch.stack([own.mean(dim=0) for own in by_concept]).numpy()
    for concept, own, ranked in zip(findings.concepts, cosines, cosines - cosines.mean(axis=0) / 2, strict=True):
        ours = [WORDS.index(word) for word, _ in concept.naming.words]
        assert [cosine for _, cosine in concept.naming.words] == pytest.approx(own[ours], abs=0.005)
        if ours:  # a concept whose two views disagree has no name. Near ties may fall either way.
            assert ranked[ours] == pytest.approx(np.sort(ranked)[::-1][:4], abs=0.005)
    # Four photos give mixed clusters, so which of them is clear enough to name is up to the segments.
    fitting = {("church", "spire"), ("church", "building"), ("garbage_truck", "wheel"), ("garbage_truck", "truck")}
    assert fitting & {(concept.label, concept.naming.name) for concept in findings.concepts}


def test_sites_in_another_order_give_the_same_concepts_from_the_cache_alone(
    nats_server, tmp_path, folders, findings, monkeypatch
):
    for model in (
        "extraction.Segmenter._segment",
        "extraction.Extractor._embedder",
        "extraction.Extractor._image_text",
    ):
        monkeypatch.setattr(
            f"fedcore.analyses.concepts.segmentation.{model}", property(lambda _: pytest.fail("it was not cached"))
        )
    again = run(nats_server, tmp_path, dict(reversed(folders.items()))).findings
    assert encode(again).digest == encode(findings).digest


def test_the_class_filter_keeps_fewer_segments_and_a_linear_tail_is_warned_of(
    nats_server, tmp_path, folders, collections
):
    experiment = experiment_of(model={"imageSize": 128}, concepts={**CONCEPTS, "filter": "class", "layer": "layer4"})
    found = run(nats_server, tmp_path, folders, experiment.for_sites(2)).findings
    kept = collection_of(collections[0].site, found.dictionary.recipe)
    assert 0 < len(kept.classes) < len(collections[0].classes)
    assert kept.probabilities.min() >= 0.5
    assert "such as layer3" in found.warnings[0]
    assert {concept.tcav.score for concept in found.concepts} - {None} in ({0}, {1}, {0, 1})


def test_outputs_that_the_model_does_not_give_for_a_class_stop_the_run(nats_server, tmp_path, folders):
    swapped = experiment_of(model={"outputs": {"church": 569, "garbage_truck": 497}}).for_sites(2)
    with pytest.raises(InputError, match=r'images of "church"\. Its most common answer is 497 \(church\)'):
        run(nats_server, tmp_path, folders, swapped)


def test_sites_with_different_copies_of_a_model_are_not_added_up(nats_server, tmp_path, folders, monkeypatch):
    def name_models(self, site) -> FoundationModels:
        return FoundationModels(digests={"facebook/dinov2-small": site.name}, features=384)

    monkeypatch.setattr(NameModels, "run", name_models)
    with pytest.raises(InputError, match="a and b have different copies of facebook/dinov2-small"):
        run(nats_server, tmp_path, folders)


@pytest.mark.parametrize("segmenter", ["sam2", "slic"])
def test_grey_transparent_huge_and_tiny_photos_are_all_segmented_with_progress(tmp_path, folders, findings, segmenter):
    photo = Image.open(next((folders["a"] / "church").iterdir()))
    for split in ("train", "val", "test"):  # with all three given, nothing is carved out of train
        (tmp_path / "odd" / split / "church").mkdir(parents=True)
    odd = [photo.convert("L"), photo.convert("RGBA"), photo.resize((4000, 3000)), photo.resize((1, 1))]
    for number, image in enumerate(odd):
        image.save(tmp_path / f"odd/train/church/{number}.tiff")
    recipe, shown = findings.dictionary.recipe, []
    recipe = recipe.model_copy(
        update={"spec": recipe.spec.model_copy(update={"segmenter": segmenter, "images_per_class": 9})}
    )
    found = collection_of(site_of(tmp_path / "odd", tmp_path / "state", lambda *done: shown.append(done)), recipe)
    assert {found.examples[image].file[-6] for image in found.images} >= {"0", "1", "2"}
    assert shown == [(0, 4), (1, 4), (2, 4), (3, 4)]


def test_a_prompt_takes_the_segments_that_fit_it_and_shows_them(nats_server, tmp_path, folders, monkeypatch):
    monkeypatch.setattr(cav_examples, "everyday_words", lambda: WORDS)  # the whole of it takes half a minute
    own = [{"name": name, "prompt": f"a {name}", "classes": ["garbage_truck"]} for name in ("tyre", "jellyfish")]
    experiment = experiment_of(model={"imageSize": 128}, concepts={**CONCEPTS, "own": own}).for_sites(2)
    found = run(nats_server, tmp_path / "run", folders, experiment).findings
    *_, tyre, jellyfish = found.concepts
    assert (tyre.id, tyre.source, tyre.tcav.images > 0) == ("garbage_truck/tyre", "prompt", True)
    assert sum(tyre.support.values()) > sum(jellyfish.support.values())
    assert tyre.gallery[0][0] == "b"
    recipe, site = found.dictionary.recipe, site_of(folders["b"], tmp_path / "b")  # a's photos show no tyre
    best = cav_examples.Examples(site, recipe, found.dictionary.centres).candidates[-2][0][0]
    assert CLASSES[collection_of(site, recipe).classes[best]] == "garbage_truck"
