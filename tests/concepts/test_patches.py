"""Concepts from DINOv2's patch tokens, and their names on real medical images."""

import shutil

import numpy as np
import pytest

from fedcore.models.foundation.patch_segments import mean_tokens, segments_of
from tests.commands import fedcore, summary_of, write_experiment


def test_patches_that_look_alike_are_one_segment_wherever_they_lie():
    corners = np.zeros((16, 16), bool)
    corners[np.ix_([0, 1, 2, 3, -4, -3, -2, -1], [0, 1, 2, 3, -4, -3, -2, -1])] = True
    tokens = np.eye(8)[corners.ravel().astype(int)]
    masks = segments_of(tokens, 64, 128)
    (darkest,) = masks[masks[:, 0, 0]]
    assert darkest[np.ix_([0, -1], [0, -1])].all()
    assert not (darkest & ~corners.repeat(4, axis=0).repeat(8, axis=1)).any()
    assert masks.sum(axis=0).max() == 1
    assert mean_tokens(tokens, darkest[None])[0] == pytest.approx(np.eye(8)[1], abs=0.05)
    assert mean_tokens(tokens, masks[:0]).shape == (0, 8)


def test_fundus_photographs_get_the_terms_for_eyes_and_every_concept_a_description(nats_server, real_data, tmp_path):
    for label in ("glaucoma", "diabetic_retinopathy"):
        (folder := tmp_path / "eyes" / label).mkdir(parents=True)
        for file in sorted((real_data / "fundus" / label).iterdir())[:400:20]:
            shutil.copy(file, folder)
    concepts = {"segmenter": "patches", "perClass": 8, "testImagesPerClass": 0, "named": 1, "restarts": 1}
    spec = {"model": {"name": "small_cnn", "imageSize": 32}, "train": {"rounds": 1}, "concepts": concepts}
    fedcore(
        "run", write_experiment(tmp_path, **spec), "--data", tmp_path / "eyes", "--sites", 1, "--out", tmp_path / "run"
    )
    found = summary_of(tmp_path / "run")["concepts"]
    by_name = {one["name"]: one for one in found}
    assert {"optic disc", "black background"} <= by_name.keys()
    assert "black area" in by_name["black background"]["description"]
    assert by_name["optic disc"]["area"] < 0.15
    assert all(one["description"] and one["kind"] is None for one in found)
