import json

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from skimage import data

from fedcore.core.errors import InputError
from fedcore.models.download import model_folder
from fedcore.models.foundation.catalogue import digests_of, weight_files
from fedcore.models.foundation.clip import load_image_text
from fedcore.models.foundation.dinov2 import Embedder
from fedcore.spec.concepts import ConceptModels, ConceptSpec
from tests.transformers_at_hand import saved

CPU = torch.device("cpu")
PHOTOS = [
    np.asarray(Image.fromarray(photo).resize((224, 224))) for photo in (data.cat(), data.coffee(), data.astronaut())
]
TEXTS = ["a photo of a cat", "a photo of a cup of coffee", "a photo of an astronaut"]


def image_text(model, precision="float32"):
    spec = ConceptSpec(segmenter="slic", filter="class", models=ConceptModels(image_text=model))
    return load_image_text(weight_files(spec)[model].parent, CPU, precision)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_siglip_tells_the_photos_apart(precision):
    model = image_text("google/siglip-base-patch16-224", precision)
    chances = torch.tensor(model.scale * model.images(PHOTOS) @ model.texts(TEXTS).T).softmax(dim=1)
    assert chances.diagonal().min() > 0.95


@torch.no_grad()
def test_open_clip_from_a_local_folder_equals_open_clip_itself(tmp_path, monkeypatch):
    name, architecture = "timm/vit_base_patch32_clip_224.openai", "ViT-B-32-quickgelu"
    reference, _, prepare = open_clip.create_model_and_transforms(architecture)
    (folder := tmp_path / name).mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": open_clip.get_model_config(architecture)}))
    save_file(reference.eval().state_dict(), folder / "open_clip_model.safetensors")
    monkeypatch.setenv("FEDCORE_MODELS", str(tmp_path))

    model = image_text(name)
    images = reference.encode_image(torch.stack([prepare(Image.fromarray(photo)) for photo in PHOTOS]), normalize=True)
    texts = reference.encode_text(open_clip.get_tokenizer(architecture)(TEXTS), normalize=True)
    np.testing.assert_allclose(model.images(PHOTOS), images, atol=1e-5)
    np.testing.assert_allclose(model.texts(TEXTS), texts, atol=1e-5)


def test_a_hub_model_whose_config_would_load_code_is_refused(tmp_path, monkeypatch):
    config = {"model_cfg": {"text_cfg": {"hf_tokenizer_name": "a/b", "tokenizer_kwargs": {"trust_remote_code": True}}}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("fedcore.models.download._download", lambda model, name, *_: tmp_path / name)
    with pytest.raises(InputError, match="loads parts of itself from elsewhere"):
        image_text("stranger/clip")


@torch.no_grad()
def test_the_embedder_equals_transformers_own_pipeline():
    folder = model_folder("facebook/dinov2-small", ["config.json", "model.safetensors", "preprocessor_config.json"])
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(PHOTOS, do_resize=False, return_tensors="pt")
    expected = torch.nn.functional.normalize(transformers.AutoModel.from_pretrained(folder)(**inputs).pooler_output)
    np.testing.assert_allclose(Embedder(folder, 224, CPU, "float32")(PHOTOS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dinov2_with_registers", {}),
        ("dinov2", {"image_mean": 0.53, "image_std": 0.26}),
        ("dinov2", {"do_normalize": False}),
    ],
)
@torch.no_grad()
def test_an_embedder_keeps_its_registers_and_its_own_normalisation(tmp_path, monkeypatch, kind, settings):
    original, folder = saved(kind, tmp_path, monkeypatch).base_model, tmp_path / "ours" / kind
    (processor := transformers.ViTImageProcessorPil(size=32, resample=3, **settings)).save_pretrained(folder)
    expected = torch.nn.functional.normalize(original(**processor(PHOTOS, return_tensors="pt")).pooler_output)
    np.testing.assert_allclose(Embedder(folder, 32, CPU, "float32")(PHOTOS), expected, atol=1e-5)

    spec = ConceptSpec(segmenter="slic", models=ConceptModels(embedder=f"ours/{kind}"))
    with_processor = digests_of(spec)
    (folder / "preprocessor_config.json").unlink()
    assert digests_of(spec) != with_processor  # so a site that lacks the file cannot take part unnoticed


def test_an_embedder_that_is_no_dinov2_is_refused(tmp_path, monkeypatch):
    saved("vit", tmp_path, monkeypatch)
    with pytest.raises(InputError, match='of the kind "vit"'):
        Embedder(tmp_path / "ours/vit", 32, CPU, "float32")


def test_a_model_of_another_kind_is_refused_and_not_filled_with_random_weights(tmp_path):
    (tmp_path / "config.json").symlink_to(model_folder("facebook/dinov2-small") / "config.json")
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="has no weight for"):
        Embedder(tmp_path, 112, CPU, "float32")
