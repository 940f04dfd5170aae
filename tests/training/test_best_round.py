from fedcore.analyses.census import section as participation
from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.evaluation.tasks import Validate
from fedcore.models.factory import starting_classifier
from fedcore.problems.tallies import ConfusionStats
from tests.harness import asynchronous, experiment_of, federation
from tests.pictures import write_classes
from tests.sites import train


@asynchronous
async def test_a_round_that_only_the_easy_site_validated_is_not_taken_as_the_best(nats_server, tmp_path, monkeypatch):
    asked = []

    def evaluate(self, site) -> ConfusionStats:
        """The hard site fails in round 1, and after that gets 6, then 7, 8 and 9 of 20 right."""
        tally = self.zero()
        asked.extend([site.name] * (site.name == "hard"))
        if site.name == "hard" and len(asked) == 1:
            raise MemoryError
        right = 20 if site.name == "easy" else 4 + len(asked)
        tally.confusion[0] = right, 20 - right
        return tally

    monkeypatch.setattr(Validate, "run", evaluate)
    folders = {site: write_classes(tmp_path / site, {"cat": 15, "dog": 15}) for site in ("easy", "hard")}
    spec = experiment_of(model={"name": "small_cnn"}, train={"rounds": 3}, participation={"quorum": 1}).spec
    async with federation(nats_server, tmp_path, folders) as bed:
        census = await take_census(bed.coordinator(spec), spec)
        trained = await train(bed.coordinator(spec), census, starting_classifier(spec, census.classes), spec.train)
    assert (trained.outcome.history.best_round, trained.outcome.best_round) == (1, 3)


def test_results_that_leave_a_site_out_are_warned_of():
    def step(key, counted, missing):
        return {
            "step": key,
            "sites": counted,
            "missing": missing,
            "rejected": [],
            "reasons": dict.fromkeys(missing, ""),
        }

    steps = [step("train.1.fit", ["a"], ["b", "c"]), step("train.2.fit", ["a", "b"], ["c"]), step("test", ["c"], ["a"])]
    assert participation.warnings(steps) == [
        "No update from c counted in any round of training.",
        "The test figures leave out a, from which no reply counted.",
    ]
    masked = [step("test.pooled", ["c"], ["b"]), step("test.pooled.again-2", ["c"], ["a"]), step("test", ["c"], [])]
    assert participation.warnings(masked) == ["The test figures leave out a, from which no reply counted."]
