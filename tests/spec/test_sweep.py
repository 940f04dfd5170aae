import pytest

from fedcore.core.errors import InputError
from fedcore.spec.sweep import as_sweep, load_variants, siblings_of


@pytest.fixture
def variants(tmp_path):
    def load(spec):
        (file := tmp_path / "sweep.yaml").write_text(f"metadata: {{name: eyes}}\nspec:\n  dataset: d\n  {spec}")
        return load_variants(file)

    return load


def test_lists_make_a_run_for_each_combination(variants):
    found = variants("seed: [1, 2]\n  classes: [a, b]\n  train: {learning_rate: [1e-3, 0.01]}")
    assert [one.experiment.metadata.name for one in found] == ["eyes-1", "eyes-2", "eyes-3", "eyes-4"]
    expected = [(1, 0.001), (1, 0.01), (2, 0.001), (2, 0.01)]
    assert [(one.experiment.spec.seed, one.experiment.spec.train.learning_rate) for one in found] == expected
    assert [tuple(one.values.values()) for one in found] == expected


def test_a_field_that_is_a_list_makes_no_sweep(variants):
    (only,) = variants("classes: [a, b]\n  train: {}\n  evaluation: {baselines: [alone, centralised]}")
    assert (only.experiment.metadata.name, only.values) == ("eyes", {})


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("train: {rounds: [3]}", "line 4: spec.train.rounds needs one value or, for a sweep, two"),
        ("train: {rounds: [3, 3]}", "two or more that differ"),
        ("train: {rounds: [3, many]}", 'line 4: spec.train.rounds must be a whole number, not "many"'),
        (
            f"seed: {list(range(1000))}\n  train: {{rounds: {list(range(1, 1000))}}}",
            "999,000 runs, and a sweep may have 32",
        ),
    ],
)
def test_a_wrong_list_is_named(variants, spec, words):
    with pytest.raises(InputError, match=words):
        variants(spec)


@pytest.mark.parametrize(
    "spec",
    [
        "model: {name: [small_cnn, resnet18]}\n  train: {}",  # whose defaults differ
        "train: {augmentation: {flip: [true, false]}}\n  privacy: {noiseMultiplier: [0, 1]}\n  provenance: {}",
        "train: {}\n  analyses: {a.b: {c.d: 1}}\n  seed: [1, 2]",
    ],
)
def test_each_run_of_a_sweep_tells_all_the_others(variants, spec):
    runs = {one.metadata.name: one for one in as_sweep([one.experiment for one in variants(spec)])}
    for name, run in runs.items():
        assert siblings_of(run) | {name: run} == runs
