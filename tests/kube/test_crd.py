import json

import pytest

from fedcore.errors import InputError
from fedcore.kube.crd import crd_yaml
from fedcore.kube.resource import Resource
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import experiment_yaml, load_experiment
from tests.needs import REPOSITORY

HEAD = "apiVersion: fedcore.dev/v1alpha1\nkind: Experiment\nmetadata: {name: test}\nspec:\n  dataset: pets\n"
AWKWARD = """\
  classes: [0, 1]
  seed: 9223372036854775807
  suspend: false
  model: {imageSize: 64, preprocessing: {resize: 72, mean: 0.5, std: [1, 1, 1]}}
  train: {learningRate: 1e-3, weightDecay: 0, augmentation: {}, overrides: [{fromRound: 2, localEpochs: 1}]}
"""


def as_stored(kube, text, how="apply"):
    return Resource(json.loads(kube.kubectl(how, "-f-", "--dry-run=server", "-o=json", text=text).stdout))


def test_the_crd_is_that_of_the_schema():
    assert (REPOSITORY / "k8s/crd.yaml").read_text() == crd_yaml(), "run: make docs"


def test_a_file_means_the_same_through_kubectl(kube, tmp_path):
    (awkward := tmp_path / "awkward.yaml").write_text(HEAD + AWKWARD)
    for path in [*REPOSITORY.glob("examples/*.yaml"), awkward]:
        expected = load_experiment(path)
        for text in (path.read_text(), experiment_yaml(expected)):  # the second has every default written out
            assert Experiment.model_validate_json(as_stored(kube, text).request().experiment).spec == expected.spec


def test_kubectl_refuses_what_one_field_shows_to_be_wrong(kube):
    for spec, words in [
        ({"train": {"round": 3}}, 'unknown field "spec.train.round"'),
        ({"train": {"learningRate": 0}}, "spec.train.learningRate in body should be greater than 0"),
        ({"train": {"strategy": "fedmagic"}}, 'supported values: "fedavg"'),
        ({"dataset": "/data/pets"}, "spec.dataset in body should match"),
        ({"participation": {"deadline": "soon"}}, "spec.participation.deadline in body should match"),
        ({"model": {"weights": "ours.pt"}}, 'only "fedcore submit" can upload'),
    ]:
        assert words in kube.apply(succeeds=False, **spec).stderr
    assert "metadata.name" in kube.apply("a" * 64, succeeds=False).stderr


@pytest.mark.parametrize("how", ["apply", "create"])
def test_an_empty_section_is_not_taken_for_an_absent_one(kube, how):
    with pytest.raises(InputError, match=r'spec.train is empty. Write "train: \{\}"'):
        as_stored(kube, HEAD + "  train:\n", how).request()


def test_only_suspend_may_change(kube):
    spec = {"classes": [0, "b"], "model": {"preprocessing": {"mean": 0.5}}, "train": {"rounds": 2}}
    spec["analyses"] = {"brightness": {"bands": 4}}
    kube.apply(**spec)
    for field, changed in [
        ("train", spec | {"train": {"rounds": 3}}),
        ("model", spec | {"model": {"preprocessing": {"mean": 0.4}}}),
        ("monitor", spec | {"monitor": {}}),
        ("analyses", spec | {"analyses": {"brightness": {"bands": 5}}}),
        ("classes", {name: spec[name] for name in ("model", "train", "analyses")}),
    ]:
        refusal = kube.apply(succeeds=False, **changed).stderr
        assert f"spec.{field}: " in refusal
        assert "cannot change" in refusal
    kube.apply(**spec, suspend=True)
    kube.apply(**spec)
    assert kube.get()["metadata"]["generation"] == 3
