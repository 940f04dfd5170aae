import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fedcore.core.errors import InputError
from fedcore.spec.loading import experiment_yaml, fields_of, load_experiment
from tests.needs import REPOSITORY

HEAD = "metadata:\n  name: eyes\nspec:\n  dataset: fundus\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("spec") / "eyes.yaml"

    def load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_experiment(path)

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  train:\n    round: 3", 'line 6: spec.train.round is not a field. Did you mean "rounds"?'),
        ("  train:\n    local_epochs: 3\n    localEpochs: 3", 'line 6: "local_epochs" is "localEpochs" a second time'),
        ("  train:\n    early_stopping:\n\n      patience: x", "line 8: spec.train.earlyStopping.patience must be"),
        ("  analyses:\n    brightness:", 'spec.analyses.brightness is empty. Write "brightness: {}"'),
        pytest.param("  classes: " + "[" * 5000, "line 5: it nests over 20 levels deep", id="deep"),
        pytest.param("#" * 2**20, "is over 1 MiB", id="large"),
        pytest.param(
            "".join(f"  x{n}: &a{n} [{f'*a{n - 1}, ' * 9 if n else 0}]\n" for n in range(12)),
            "100,000 values",
            id="aliases",
        ),
        ("  rounds: 3", "line 5: spec.rounds is not a field. Did you mean spec.train.rounds?"),
        ("  model: {name: resnet-18}", 'spec.model.name cannot be "resnet-18". Did you mean "resnet18"?'),
        ("  concepts:\n    quality: fats", 'line 6: spec.concepts.quality cannot be "fats". Did you mean "fast"?'),
        ("  concepts: {perClass: many}", 'perClass must be a whole number from 1 to 256, or "auto", not "many".'),
        ("  concepts: {segmenter: sam}", "Choose from: sam2, sam2-meta, patches, slic, plugin:NAME."),
        ("  concepts: {own: [{name: a/b}]}", "own.0.name cannot be"),
        ("  concepts: {own: [{name: 3}]}", "own.0.name is a number"),
        ("  concepts: {own: [{name: a, promt: b}]}", 'Did you mean "prompt"?'),
        ("  concepts: {own: [{name: a}, {name: a}]}", "names a concept twice"),
        ("  concepts: {own: [a]}", 'own.0 must be a set of "name: value" lines'),
        ("  concepts: {vocabulary: words.txt}", "vocabulary must be a list"),
        ("  concepts: {vocabulary: ['', b]}", "vocabulary.0 cannot be"),
        ("  concepts: {followEvery: 2}", "followEvery applies only to training"),
        ("  train:\n    rounds: 0", 'line 6: spec.train.rounds must be greater than or equal to 1, not "0".'),
        ("  train:\n    rounds: true", 'must be a whole number, not "true".'),
        ("  train:\n    learningRate: nan", "must be a finite number"),
        ("  train:\n    rounds:", "line 6: spec.train.rounds is empty."),
        ("  train:", 'line 5: spec.train is empty. Write "train: {}"'),
        ("  model: resnet18", 'spec.model must be a set of "name: value" lines'),
        ("  model: {name: small_cnn}", "line 5: spec.model is neither pretrained nor trained."),
        (
            "  train: {}\n  model:\n    name: small_cnn\n    imageSize: 8",
            "line 8: spec.model.imageSize must be at least 28",
        ),
        ("  participation: {deadline: 30}", "Write a duration such as 90s"),
        ("  suspend: true", "spec.suspend is for kubectl"),
        ("  privacy: {threshold: 3}", 'spec.privacy.threshold applies only with "secureAggregation: true"'),
        ("  monitor:", 'spec.monitor is empty. Write "monitor: {}"'),
        ("  train:\n    plateau:", 'line 6: spec.train.plateau is empty. Write "plateau: {}"'),
        ("  train: {proximalMu: 1}", 'proximalMu applies only with "strategy: fedprox"'),
        ("  train: {overrides: [{fromRound: 2, los: focal}]}", 'Did you mean "loss"?'),
        ("  train: {overrides: [{fromRound: 2, loss: fokal}]}", 'cannot be "fokal". Did you mean "focal"?'),
        ("  train: {overrides: [{fromRound: 21}]}", "starts at round 21, but there are 20"),
        ("  train: {}\n  evaluation: {baselines: [centralized]}", 'Did you mean "centralised"?'),
        ("  train: {}\n  monitor: {siteWeight: 1}", "Set participation.fraction below 1"),
        ("  train: {freezeBackbone: true}\n  model: {name: small_cnn}", "would freeze random weights"),
        ("  model: {name: 'timm:hf-hub:a/b'}", "Or write timm:NAME"),
        ("  model: {preprocessing: {resize: 200}}", "resize must be at least imageSize, 224"),
        ("  model: {preprocessing: {mean: [0, 0]}}", "mean has 2 numbers"),
        ("  seed: 1\n  seed: 2", 'line 6: "seed" is given twice.'),
        ("\tseed: 1", "Indent with spaces, not tabs."),
        ("\xa0\xa0seed: 1", "line 5: The file has no-break spaces"),
        ("```", "Remove the lines of backticks."),
        ("---\nkind: Experiment", "a second document starts here"),
        ("  classes: &all [*all]", "nests without end"),
    ],
)
def test_a_fault_names_its_line_its_field_and_the_fix(load, text, message):
    with pytest.raises(InputError) as caught:
        load(HEAD + text)
    assert message in str(caught.value)
    assert "eyes.yaml" in str(caught.value)


def test_a_misspelt_required_field_is_one_fault(load):
    with pytest.raises(InputError, match=r'^[^\n]*spec\.datset is not a field\. Did you mean "dataset"\?$'):
        load(HEAD.replace("dataset", "datset"))


def test_scalars_mean_what_their_field_needs(load):
    spec = load(HEAD + "  classes: [no, yes, 007, 1.10]\n  train: {learningRate: 1e-3}").spec
    assert spec.classes == ["no", "yes", "007", "1.10"]
    assert spec.train.learning_rate == 0.001


CLEAN = (
    HEAD
    + """  classes: [caf\xe9, big_cat]
  train:
    learningRate: 0.001  # gentle
    overrides:
      - fromRound: 2
        localEpochs: 1
  analyses:
    my_own: {some_key: 1}
"""
)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        CLEAN.replace("learningRate", "learning_rate").replace("fromRound", "from_round"),
    ],
    ids=["1e-3", "crlf", "bom", "utf-16", "windows", "tabs", "inner tabs", "snake_case"],
)
def test_a_file_means_the_same_however_it_was_typed_or_saved(load, saved):
    assert (experiment := load(saved)) == load(CLEAN)
    assert experiment.spec.analyses == {"my_own": {"some_key": "1"}}


def test_an_absent_section_is_off_and_an_empty_one_has_defaults(load):
    spec = load(HEAD + "  train: {}\n  participation: {deadline: 1h30m}").spec
    assert (spec.concepts, spec.train.rounds, spec.participation.deadline_seconds) == (None, 20, 5400)


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_an_example_with_its_defaults_filled_in_reads_back_the_same(load, path):
    experiment = load_experiment(path)
    assert load(experiment_yaml(experiment)) == experiment


NAMES = st.sampled_from([str(location[-1]) for location, _ in fields_of()])
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
)


@given(st.binary(max_size=40) | TREES.map(lambda tree: yaml.safe_dump({"metadata": {"name": "a"}, "spec": tree})))
def test_any_file_is_an_experiment_or_a_clear_error(load, content):
    try:
        outcome = load(content).kind
    except InputError as error:
        outcome = str(error)
    assert outcome == "Experiment" or "eyes.yaml" in outcome
