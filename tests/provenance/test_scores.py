import numpy as np
import pytest
import torch
from scipy.special import softmax

from fedcore.analyses.provenance.credit import Credit, with_last_layers_stressed
from fedcore.analyses.provenance.integrated_gradients import Tolerance, WeightPath
from fedcore.analyses.provenance.rankings import AttributionTarget, Ranking, margin
from fedcore.analyses.provenance.tracefl import TraceFL
from fedcore.analyses.provenance.tracing import trace_round, trace_whole_run
from fedcore.analyses.training.contributions import ContributionTracker
from fedcore.models.contributions import Contributions, Layout
from fedcore.models.inputs import Input
from fedcore.models.networks import network_of
from fedcore.spec.experiment import ProvenanceSpec
from tests.models.test_lora import as_if_trained, started
from tests.provenance.oracle import site_by_site
from tests.sites import model_of, train_task, with_one_output
from tests.transformers_at_hand import saved

SITES, MODELS = ["a", "b", "c"], ["resnet18", "hvr18", "bert", "gpt2", "lora"]
PHOTOS = list(np.random.default_rng(0).integers(0, 256, (2, 40, 40, 3), np.uint8))
TEXTS = ["the cat purrs", "a dog barks the dog runs"]


def layout_of(model) -> Layout:
    task = train_task(model, **({"lora": {}} if model.card.adapters else {}))
    return ContributionTracker.of(model.weights, task.parts, task.spec, ProvenanceSpec()).layout


def moved(model, size):
    """Random contributions that lead to the model."""
    layout = layout_of(model)
    by_site = size * np.random.default_rng(1).standard_normal((len(SITES), layout.size), np.float32)
    return Contributions(layout=layout, weights=layout.vector(model.weights), sites=SITES, by_site=by_site)


@pytest.fixture(params=MODELS)
def case(request, tmp_path, monkeypatch):
    if request.param == "lora":
        saved("bert", tmp_path, monkeypatch)
        return as_if_trained(started({"name": "hf:ours/bert"}, lora={})), TEXTS
    if request.param in ("bert", "gpt2"):
        saved(request.param, tmp_path, monkeypatch)
        return model_of(f"hf:ours/{request.param}", pretrained=True), TEXTS
    return model_of(request.param, imageSize=48), PHOTOS


# XCiT works out its positions once for a whole batch, so that its inputs must go one by one.
@pytest.mark.parametrize("case", [*MODELS, "timm:xcit_nano_12_p16_224"], indirect=True)
def test_the_closed_form_equals_running_each_layer_again_for_each_site(case):
    model, contents = case
    updates, network = moved(model, 0.01), network_of(model)
    own = [updates.layout.weights(updates.weights + update) for update in (*updates.by_site, 0)]
    own = [{name: torch.tensor(array) for name, array in weights.items()} for weights in own]
    prepared = np.array([model.card.preparation(content) for content in contents])
    labels = network.logits(prepared).argmax(axis=1)
    traces = list(trace_round(model, updates, [Input("", "", content) for content in contents], by_layer=True))
    by_site = TraceFL(model, updates, prepared[0]).by_site(prepared, labels)
    for row, trace in enumerate(traces):
        *scores, shared = site_by_site(network, own, network.inputs(prepared[row : row + 1]), labels[row])
        expected, found = np.array(scores) - shared, sorted(trace.sites, key=lambda one: one.site)
        close = {"rtol": 0, "atol": 1e-4 * np.abs(expected).max()}
        np.testing.assert_allclose([list(one.layers.values()) for one in found], expected, **close)
        np.testing.assert_allclose([one.score for one in found], expected.sum(axis=1), **close)
        np.testing.assert_allclose(by_site[row], expected.sum(axis=1), **close)
        np.testing.assert_allclose([one.share for one in found], softmax(np.sum(scores, axis=1)), atol=1e-4)


@pytest.mark.parametrize("method", ["by_site", "by_layer"])
def test_under_a_sigmoid_a_rounds_scores_for_the_first_class_are_the_seconds_negated(method):
    model = with_one_output(model_of("resnet18", imageSize=48))
    prepared = np.array([model.card.preparation(PHOTOS[0])] * 2)
    first, second = getattr(TraceFL(model, moved(model, 0.01), prepared[0]), method)(prepared, np.array([0, 1]))
    assert np.abs(second).max() > 1e-3
    np.testing.assert_allclose(first, -second, atol=1e-5)


def test_whole_run_shares_add_up_to_the_change_in_the_margin(case):
    model, contents = case
    whole = moved(model, 0.003)
    whole = whole.model_copy(update={"weights": whole.weights - whole.by_site.sum(axis=0)})
    first = model.with_weights(model.weights | whole.layout.weights(whole.weights))
    trace = next(trace_whole_run(model, whole, [Input("", "", contents[1])], by_layer=True))
    before, after = (network_of(one).logits(model.card.preparation(contents[1])[None])[0] for one in (first, model))
    change = (after - after.mean() - before + before.mean())[after.argmax()]
    assert trace.change == pytest.approx(change, abs=1e-5)
    assert sum(one.score for one in trace.sites) == pytest.approx(change, rel=0.01, abs=0.002)
    assert sum(one.added for one in trace.sites) == pytest.approx(change, rel=0.01, abs=0.002)
    assert sum(trace.sites[0].layers.values()) == pytest.approx(trace.sites[0].score)


def test_many_positions_at_once_give_the_gradient_of_one_after_another(case, monkeypatch):
    model, contents = case
    whole = moved(model, 0.003)
    question = AttributionTarget(model.card.preparation(contents[1])[None], margin(model.card, 0)[None])
    line, passes = WeightPath(model, whole.weights - whole.by_site.sum(axis=0), whole.layout), []
    monkeypatch.setattr("fedcore.analyses.provenance.integrated_gradients.MIN_AT_ONCE", 2)
    together = line.mean_gradient(question, Tolerance(0, 0, 8), lambda: passes.append("together"))
    monkeypatch.setattr("fedcore.analyses.provenance.integrated_gradients.MAX_AT_ONCE", 1)
    singly = line.mean_gradient(question, Tolerance(0, 0, 8), lambda: passes.append("singly"))
    assert passes.count("together") < passes.count("singly") == 7
    assert np.linalg.norm(together.gradient - singly.gradient) < 2e-3 * np.linalg.norm(singly.gradient)


def path_and_target(size):
    model = model_of("resnet18", imageSize=48)
    whole, inputs = moved(model, size), np.stack([model.card.preparation(photo) for photo in PHOTOS])
    whole = whole.model_copy(update={"by_site": whole.by_site * np.abs(whole.weights)})  # no variance turns negative
    path = WeightPath(model, whole.weights - whole.by_site.sum(axis=0), whole.layout)
    return path, AttributionTarget(inputs, np.tile(margin(model.card, 0), (2, 1))), whole.by_site


def test_two_points_give_the_sites_shares_of_a_gentle_path(monkeypatch):
    monkeypatch.setattr("fedcore.analyses.provenance.integrated_gradients.MIN_AT_ONCE", 10**6)
    monkeypatch.setenv("FEDCORE_PRECISION", "float32")
    (path, target, by_site), passes = path_and_target(0.01), []
    quick = path.quick_mean_gradient(target, Tolerance(0.05, 0, 32), lambda: passes.append(1))
    fine = path.mean_gradient(target, Tolerance(0, 0, 32))
    assert len(passes) == 2
    assert quick.change == pytest.approx(fine.change)
    assert by_site @ quick.gradient == pytest.approx(by_site @ fine.gradient, abs=0.05 * abs(fine.change))


def test_points_that_add_up_only_by_chance_are_not_accepted(monkeypatch):
    """The score's slope is 1 but for a term that is odd about the middle, which no symmetric rule can see."""
    monkeypatch.setattr("fedcore.analyses.provenance.integrated_gradients.MIN_AT_ONCE", 10**6)
    path, target, _ = path_and_target(0.01)
    monkeypatch.setattr(path, "_scores", lambda _, position, is_mixed: [position])
    monkeypatch.setattr(path, "mean_gradient", lambda *_: "the fine one")
    monkeypatch.setattr(path, "_at_point", lambda _, at, *rest: (at, 1))
    assert path.quick_mean_gradient(target, Tolerance(0.05, 0, 32)).change == 1
    monkeypatch.setattr(path, "_at_point", lambda _, at, *rest: (at, 1 + np.sign(at - 0.5)))
    assert path.quick_mean_gradient(target, Tolerance(0.05, 0, 32)) == "the fine one"


LAYOUT = Layout(parameters={"a.weight": (2, 2), "a.bias": (2,), "b.weight": (3,)}, statistics={})


def credits_for(by_site, gradient, stressed):
    sites, first = list("abcd")[: len(by_site)], np.zeros(9, np.float32)
    credit = Credit(Contributions(layout=LAYOUT, weights=first, sites=sites, by_site=np.float32(by_site)))
    return credit.by_layer(credit.added(np.float32(gradient)), np.float32(stressed))


@pytest.mark.parametrize("seed", range(5))
def test_a_sites_credit_is_an_even_share_of_the_sum_and_its_own_rest(seed):
    *by_site, gradient, stressed = np.random.default_rng(seed).normal(size=(5, 9))

    def of_tensor(place):
        parts = np.array(by_site)[:, place]
        total = parts.sum(axis=0)
        rests = [part - total * np.linalg.lstsq(total[:, None], part)[0] for part in parts]
        return [total / 3 @ gradient[place] + rest @ stressed[place] for rest in rests] + [0]

    found = credits_for([*by_site, np.zeros(9)], gradient, stressed)  # a site that Krum never chose gets nothing
    assert found["a"] == pytest.approx(np.add(of_tensor(slice(0, 4)), of_tensor(slice(4, 6))), abs=1e-4)
    assert found["b"] == pytest.approx(of_tensor(slice(6, 9)), abs=1e-4)


def test_a_small_site_that_alone_taught_something_comes_before_a_large_one():
    common, own = np.eye(9)[0], np.eye(9)[1]
    by_site, gradient = np.array([10 * common, common + own, common]), common + own
    assert (by_site @ gradient).argmax() == 0
    assert credits_for(by_site, gradient, gradient)["a"].argmax() == 1


def test_a_layer_weighs_half_as_much_as_the_next_and_the_change_moves_as_many_logits():
    # a moves 6 logits and b 3. With weights of 1/2 and 1 that is 6, so for a change of 9 both are scaled by 9/6.
    stressed = with_last_layers_stressed(np.ones(9, np.float32), LAYOUT, np.ones(9), -9)
    assert stressed.tolist() == [0.75] * 6 + [1.5] * 3


def test_a_site_that_moved_only_batchnorms_statistics_gets_the_whole_change():
    model = model_of()
    layout = layout_of(model)
    by_site = np.zeros((2, layout.size), np.float32)
    by_site[1, layout.first_statistic :] = 0.3
    last = model.with_weights(model.weights | layout.weights(layout.vector(model.weights) - by_site[1]))
    question = AttributionTarget(model.card.framing(PHOTOS[0])[None], margin(model.card, 0)[None])
    gradient, change = WeightPath(last, layout.vector(model.weights), layout).mean_gradient(
        question, Tolerance(0.005, 0, 512)
    )
    assert abs(change) > 0.01
    assert -by_site @ gradient == pytest.approx([0, change], rel=0.01)


@pytest.mark.parametrize(
    ("scores", "is_conclusive"),
    [([1, 3, -5], True), ([2.9, 3, -5], False), ([-1, -3, -5], False), ([0, 0, 0], False), ([2], True)],
)
def test_close_scores_are_inconclusive(scores, is_conclusive):
    ranking = Ranking.of(SITES, np.array(scores, float))
    assert ranking.is_conclusive == is_conclusive
    assert [one.score for one in ranking.sites] == sorted(scores, reverse=True)
