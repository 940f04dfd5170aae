import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from skimage import data

from fedcore.analyses.concepts.tcav.activations import Probe
from fedcore.core.errors import InputError
from fedcore.models.classifier import Classifier
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.models.outputs import match_outputs
from fedcore.models.tensor_files import weights_digest
from tests.harness import experiment_of


def test_classes_match_outputs_by_name_synonym_wordnet_id_or_index():
    classes = ["Golf-Ball", "english_springer", "dustcart", "n03888257", "chapel"]
    assert match_outputs(classes, 1000, {"chapel": 497}) == [574, 217, 569, 701, 497]


@pytest.mark.parametrize(
    ("classes", "given", "message"),
    [
        (["zebras"], {}, r"none of .* It may be .*340 \(zebra\)"),
        (["crane"], {}, r"several .* 134 \(crane\) or 517 \(crane\)"),
        (["zebra", "horse"], {"horse": 340}, "both match output 340"),
        (["zebra"], {"zebra": 1000}, "from 0 to 999"),
        (["zebra"], {"zebar": 1}, 'Did you mean "zebra"'),
    ],
)
def test_a_class_with_no_clear_output_says_what_to_write(classes, given, message):
    with pytest.raises(InputError, match=message):
        match_outputs(classes, 1000, given)


@torch.no_grad()
def test_inception_from_a_local_folder_gives_timms_logits(tmp_path, monkeypatch):
    reference = timm.create_model("inception_v3.tv_in1k", aux_logits=True)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    inputs = prepare(Image.fromarray(data.cat()))[None]
    for module in reference.modules():  # random weights need statistics of their own to give sane numbers
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    reference(torch.cat([inputs, inputs.flip(2)]))
    (folder := tmp_path / "timm/inception_v3.tv_in1k").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"num_classes": 1000, "pretrained_cfg": reference.pretrained_cfg}))
    save_file(reference.eval().state_dict(), folder / "model.safetensors")
    monkeypatch.setenv("FEDCORE_MODELS", str(tmp_path))

    model = starting_classifier(experiment_of(model={"name": "inception_v3"}).spec, ["tabby", "zebra"])
    network, framed = network_of(model), model.card.framing(data.cat())[None]
    np.testing.assert_allclose(network.logits(framed), reference(inputs)[0], atol=2e-3)
    assert Probe(network, "Mixed_7a").activations(framed).shape == (1, 1280)


def test_a_saved_model_comes_back_whole_and_the_seed_decides_its_weights(tmp_path):
    def start(seed):
        return starting_classifier(experiment_of(model={"name": "small_cnn"}, train={}, seed=seed).spec, ["a", "b"])

    start(0).save(tmp_path / "model.safetensors")
    back = Classifier.load(tmp_path / "model.safetensors")
    assert back.card == start(0).card
    assert weights_digest(back.weights) == weights_digest(start(0).weights) != weights_digest(start(1).weights)
