"""`--from`: builds the run that goes on from a finished one, with more rounds or more analyses."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from fedcore.analyses.training.history import EarlierRounds
from fedcore.analyses.training.resumption import Resumption, Stored
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.core.errors import InputError
from fedcore.core.values import Json
from fedcore.local.uploads import carried_over, dictionary_of
from fedcore.models.classifier import Classifier, Continuing, Upload
from fedcore.models.contributions import Contributions
from fedcore.models.tensor_files import newer_format_error
from fedcore.runs import layout, migrations
from fedcore.runs.folder import read_experiment, read_model, read_summary
from fedcore.runs.integrity import Digests
from fedcore.spec.experiment import Experiment

# The fields that a run that goes on must keep.
OF_THE_MODEL = ["task", "classes", "model.name", "model.imageSize"]
# These too, if the earlier run trained: its ε, its best round, its provenance and its stored state depend on them.
OF_THE_TRAINING = [
    *("privacy.noiseMultiplier", "privacy.level", "train.selectBy", "train.strategy", "train.compression"),
    *("train.freezeBackbone", "train.freezeBatchNorm", "train.lora", "train.personalize"),
]


def going_on_from(
    folder: Path, asked: Experiment, beside: Path, say: Callable[[str], object]
) -> tuple[Experiment, Upload]:
    """The Experiment as it will run, and the upload with all that it takes over from the run in `folder`.

    `beside` is the folder of the Experiment's file.
    """
    summary, earlier, model = read_summary(folder), read_experiment(folder), read_model(folder)
    written, before = asked.as_written(), earlier.as_written()["spec"]
    spec, carried, resumption = written["spec"], carried_over(folder, earlier, summary), None
    if before.get("train") and "train" not in spec:
        spec["train"], is_unchanged = before["train"], False
    else:
        is_unchanged = _plan(spec) == _plan(before)
    _check_can_go_on(folder, asked, spec, before, summary)
    spec["model"], spec["goesOnFrom"] = before["model"], {"run": carried["splits"].run}
    if summary["train"]:
        resumption = _resumption(folder, summary, model, carried["splits"].run, "provenance" in spec)
        done, rounds = len(resumption.history.rounds), spec["train"]["rounds"] if asked.spec.train else 0
        if rounds > done:
            total = rounds
        elif is_unchanged:  # the same Experiment again can only mean more rounds
            total = done + rounds
        else:  # it asks only for its change, such as a new analysis
            total = done
        if total > done and summary.get("repair"):
            raise InputError(
                f"More rounds would undo the repair in {folder}. Go on from the run before it, and repair that."
            )
        spec["train"]["rounds"], spec["goesOnFrom"]["trained"] = total, done
        say(
            f"Going on from round {done} to round {total}."
            if total > done
            else f"Keeping the {done} rounds of {folder}."
        )
    continuing = Continuing(**carried, training=resumption and pack(resumption))
    upload = Upload(weights=model.weights, card=model.card, continuing=continuing)
    return Experiment.model_validate(written), upload.model_copy(update={"dictionary": dictionary_of(asked, beside)})


def _plan(spec: Json) -> Json:
    """What an Experiment asks for, apart from its number of rounds and whatever a command fills in."""
    rest = {name: part for name, part in spec.items() if name not in ("participation", "privacy", "goesOnFrom")}
    return rest | {"train": spec.get("train", {}) | {"rounds": None}}


def _check_can_go_on(folder: Path, asked: Experiment, spec: Json, before: Json, summary: Json) -> None:
    def at(path: str, given: Json) -> Any:
        return reduce(lambda part, name: part.get(name) if part else None, path.split("."), given)  # type: ignore[arg-type,return-value]

    for path in OF_THE_MODEL + OF_THE_TRAINING * bool(summary["train"]):
        if (now := at(path, spec)) != (was := at(path, before)):
            now, was = ("absent" if value is None else value for value in (now, was))
            raise InputError(f"spec.{path} is {now}, and was {was} in {folder}. A run that goes on must keep it.")
    if asked.spec.drift:
        raise InputError("A schedule of checks for drift goes on from no run. Leave out --from.")
    if retrainings := asked.spec.evaluation.retrainings:
        raise InputError(
            f"spec.evaluation.{retrainings[0]} trains from the first round, and --from does not. Remove one."
        )
    if summary["train"] and "provenance" in spec and "provenance" not in before:
        raise InputError(
            f"The run in {folder} kept no updates, so its rounds cannot be traced. Remove spec.provenance."
        )
    if layout.has_old_layout(summary) and at("privacy.noiseMultiplier", before):
        raise InputError(f"The noise of {folder} hid single examples and not patients, so its ε cannot be added to.")


def _resumption(folder: Path, summary: Json, best: Classifier, run: str | None, is_traced: bool) -> Resumption:
    digests, private = Digests(folder, summary), layout.private_part(folder, summary)
    best_round = summary["train"]["bestRound"]
    if layout.has_old_layout(summary):
        stored = migrations.training_state(folder, summary, read_experiment(folder).spec, is_traced)
    else:
        path = digests.check(private / layout.TRAINING_STATE)
        try:
            stored = unpack(Stored, path.read_bytes())
        except MalformedError:
            raise newer_format_error(path) from None
    done, traced = len(stored.history.rounds), summary["provenance"] if is_traced else None

    def contributions(number: int | None) -> Contributions:
        return Contributions.load(digests.check(private / layout.contributions_file(number)), best.weights)

    return Resumption(
        run=run,
        history=stored.history.model_copy(update={"earlier": EarlierRounds(count=done, best=best_round)}),
        state=stored.state,
        final=None if best_round == done else Classifier.load(digests.check(folder / layout.FINAL)).weights,
        whole_run=contributions(None) if traced else None,
        rounds=[(number, contributions(number)) for number in traced["rounds"] if number <= done] if traced else [],
    )
