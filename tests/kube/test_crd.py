import json
import re

import pytest
import yaml

from fedcore.core.errors import InputError
from fedcore.kube.crd import generated_files
from fedcore.kube.resource import Resource
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import experiment_yaml, fields_of, load_experiment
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
    for path, text in generated_files().items():
        assert (REPOSITORY / path).read_text() == text, "run: make docs"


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
        ({"train": {"optimizer": "magic"}}, 'supported values: "adamw"'),
        ({"dataset": "/data/pets"}, "spec.dataset in body should match"),
        ({"participation": {"deadline": "soon"}}, "spec.participation.deadline in body should match"),
        ({"model": {"weights": "ours.pt"}}, 'only "fedcore submit" can upload'),
    ]:
        assert words in kube.apply(succeeds=False, **spec).stderr
    assert "metadata.name" in kube.apply("a" * 64, succeeds=False).stderr


LISTS = {("spec", "train", "overrides"): {"fromRound": 2}, ("spec", "concepts", "own"): {"name": "ear"}}


def misspelt_at_every_depth():
    """For each section of the schema, its dotted path, and an Experiment with an unknown field there."""
    for place in sorted({at[:-1] for at, _ in fields_of() if at[0] == "spec"}):
        content = section = yaml.safe_load(HEAD)
        for name in place:
            section = section.setdefault(name, {})
        section["mispelt"] = 1.1
        if entry := LISTS.get(place):
            content["spec"][place[1]][place[2]] = [entry, section | entry]
        yield ".".join((*place, "mispelt")), content


def test_a_misspelt_field_is_refused_by_kubectl_and_reaches_the_operator_from_other_clients(kube):
    cases = dict(misspelt_at_every_depth())
    assert {"mispelt", "spec.privacy.mispelt", "spec.train.overrides.mispelt"} < set(cases)
    send, text = ["create", "-f-", "--dry-run=server", "-o=json"], yaml.safe_dump_all(cases.values())
    refusals = kube.kubectl(*send, text=text, succeeds=False).stderr.replace("[]", "")
    assert re.findall('unknown field "(.*?)"', refusals) == list(cases)

    kept = kube.kubectl(*send[:-1], "-o=yaml", "--validate=false", text=text).stdout
    for path, content in zip(cases, yaml.safe_load_all(kept), strict=True):
        with pytest.raises(InputError, match=path.replace(".mispelt", r"(\.1)?\.mispelt") + " is not a field"):
            Resource(content).request()


def test_a_misspelt_field_cannot_be_added_later(kube):
    kube.apply(privacy={})
    for change, words in [({"suspnd": True}, "misspelt"), ({"privacy": {"noiseMultipler": 1.1}}, "cannot change")]:
        patch = f"-p={json.dumps({'spec': change})}"
        assert words in kube.kubectl("patch", "experiment/test", "--type=merge", patch, succeeds=False).stderr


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
