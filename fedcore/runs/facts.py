"""What a finished run can state about itself, in sentences, for its dossier. A fact that the run lacks is None."""

from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.data.manifest import SPLITS
from fedcore.data.preprocessing import ResizeCrop, Tokenize
from fedcore.models.classifier import ModelConfig
from fedcore.report.figures import FIGURES, Figure, by_group_figure, examples_in, figure_in, figures_in, leading_figures
from fedcore.runs.report import findings_of
from fedcore.spec.experiment import Spec

MAX_LISTED = 30  # sites, classes or groups


def facts_of(run: Json, spec: Spec, card: ModelConfig) -> dict[str, str | None]:
    """The sentences, under the names by which checklists.yaml and the model card ask for them."""
    return _of_data(run, spec) | _of_model(run, spec, card) | _of_training(run, spec) | _of_evaluation(run, spec)


def _of_data(run: Json, spec: Spec) -> dict[str, str | None]:
    sites, examples = run["sites"], examples_in(run)
    training_sites = [name for name in sites if name not in run["heldOut"]]
    train, val, test = (sum(sites[name][split] for name in training_sites) for split in SPLITS)
    grouped = [name for name, own in sites.items() if own.get("patients")]
    labels = [own for name, own in (run["labels"] or {}).items() if name in training_sites]
    by_class = {name: sum(own[name] for own in labels) for name in run["classes"]} if labels else {}
    sizes = listing((f"{name} {count:,}" for name, count in by_class.items()), MAX_LISTED)
    skipped = sum(own["skipped"] for own in sites.values())
    has_classes = by_class and run.get("task") not in ("regression", "segmentation")
    return {
        "sites": f'The dataset "{spec.dataset}" at {_count(len(sites), "site")}: {listing(sites, MAX_LISTED)}.'
        + " They were simulated by dealing one dataset out."
        * ("--sites" in (run["reproduction"].get("command") or "")),
        "counts": f"There were {train:,} training, {val:,} validation and {test:,} test {examples}.",
        "skipped": f"The sites skipped {skipped:,} of their files or rows, as unreadable, unlabelled, repeated or "
        "withheld by a policy. Nothing was imputed.",
        "labels": f"Training {examples} by class: {sizes}." if has_classes else None,
        "splits": "Each site kept any splits that its data came with, and otherwise split it by a hash, into about 70% "
        "for training, 15% for validation and 15% for the test. The test data had no say in the model.",
        "disjoint": f"The splits are by patient at {listing(grouped, MAX_LISTED)}, as the data names or suggests them"
        + (", and by example elsewhere" if len(grouped) < len(sites) else "")
        + ". A patient who is at two sites cannot be recognised."
        if grouped
        else "The splits are by example, as no site's data says which examples share a patient.",
    }


def _of_model(run: Json, spec: Spec, card: ModelConfig) -> dict[str, str | None]:
    names, model = listing(card.classes, MAX_LISTED), spec.model
    outputs = {
        "multilabel": f"It gives a probability for each of the labels {names}.",
        "ordinal": f"It gives a probability for each of the ordered classes {names}.",
        "regression": f"It gives one number, {names}.",
        "segmentation": f"It gives a mask of the structures {names}.",
    }
    start = f"random weights, drawn with the seed {spec.seed}"
    if model.weights or model.pretrained:
        start = (
            f"the weights in {model.weights.rpartition('/')[2]}" if model.weights else "published pretrained weights"
        )
    versions = listing((f"{name} {version}" for name, version in run["reproduction"]["versions"].items()), MAX_LISTED)
    return {
        "model": f"{'A U-Net on ' * (card.head == 'decoder')}{card.architecture.partition('@')[0]}, a neural network.",
        "inputs": _inputs(card),
        "outputs": outputs.get(card.task, f"It gives a probability for each of the classes {names}."),
        "decision": _decision(card),
        "start": f"It began from {start}." if spec.train else None,
        "ensembling": "There is no ensemble: the run keeps one model."
        + " Each site also has layers of its own." * bool(spec.train and spec.train.personalize != "none"),
        "software": f"It was made with {versions}." if versions else None,
        "file": "The weights are in model.safetensors, and every setting is in experiment.yaml.",
        "drift": '"fedcore predict" flags an input that is unlike the data of the run, and "fedcore drift" tests a set.'
        if (run.get("driftReference") or {}).get("patients")
        else None,
        "privacy": _privacy(run["privacy"]) if spec.train else None,
    }


def _inputs(card: ModelConfig) -> str:
    if isinstance(how := card.preparation, Tokenize):
        return f"It reads a text, cut to {how.most_tokens} tokens."
    scale = f", with values from {how.scale.low:,.6g} to {how.scale.high:,.6g} on its grey scale" if how.scale else ""
    size = " × ".join(map(str, how.shape))
    if isinstance(how, ResizeCrop):
        fitted = f"resized and cropped at the centre to {size}" if how.resize else f"squeezed to {size}"
        return f"It reads an image and nothing else, {fitted} pixels{scale}."
    grid = f" of {' × '.join(f'{side:.3g}' for side in how.spacing)} mm" if how.spacing else ""
    cells = "voxels" if card.reads_volumes else "pixels"
    return f"It reads {how.reads} and nothing else, resampled, {size} {cells}{grid} at a time{scale}."


def _decision(card: ModelConfig) -> str | None:
    if not (card.has_one_class or card.task == "multilabel"):
        return None
    rule, answer = card.rule, "Its answer is the most probable class."
    if card.task == "multilabel":
        threshold = "a threshold that was set on validation data" if rule.thresholds else "a probability of 0.5"
        answer = f"A label is called from {threshold}."
    elif rule.threshold is not None and card.positive is not None:
        threshold = f"a probability of {rule.threshold:.3g}, which was set on validation data"
        answer = f"It answers {card.classes[card.positive]} from {threshold}."
    scaled = f" The logits are divided by a temperature of {rule.temperature:.3g}, which was fitted on validation data."
    return answer + (scaled if rule.temperature != 1 else " Its probabilities were not recalibrated.")


def _privacy(privacy: Json) -> str:
    masked = (
        "The hub saw only sums of the sites' updates."
        if privacy["secureAggregation"]
        else "The hub could see each site's updates."
    )
    if privacy["epsilon"] is None:
        return f"{masked} No noise was added, so the model may give away some of its training data."
    spent = f"ε = {privacy['epsilon']:,.2f} and δ = {privacy['delta']:g}"
    return f"{masked} It was trained with differential privacy, at {spent}."


def _of_training(run: Json, spec: Spec) -> dict[str, str | None]:
    if not ((train := spec.train) and (trained := run["train"])):
        none = "The model was trained elsewhere, and this run only evaluated it."
        return {"training": None, "selection": None, "imbalance": None, "updating": None, "recipe": none}
    augmented = "with" if train.augmentation or train.transform else "without"
    locally = (
        f"{_count(train.local_epochs, 'local epoch')} of {train.optimizer}, at a rate of {train.learning_rate:g}, "
        f"in batches of {train.batch_size}, {augmented} augmentation"
    )
    recipe = (
        f"It was trained by federated learning with {train.strategy}, for {_count(len(trained['rounds']), 'round')}. "
        f"In each, a site ran {'a custom trainer' if train.has_own_trainer else locally}."
    )
    by = FIGURES[trained.get("selectBy", "macroF1")].name
    remedies = {
        "class weights": train.class_weights,
        "logit adjustment": trained.get("adjustedLogits"),
        "a focal loss": train.loss == "focal",
    }
    used = listing(name for name, is_used in remedies.items() if is_used)
    changed = "A shortcut was repaired in" if run.get("repair") else "A site was taken out of" if run["undo"] else None
    return {
        "training": recipe,
        "recipe": recipe,
        "selection": "The last round was kept, as this run is a repair."
        if run.get("repair")
        else f"Round {trained['bestRound']} was kept, chosen by its validation {by}.",
        "imbalance": None
        if train.own_code or run.get("task") in ("regression", "segmentation")
        else f"Against imbalance, training used {used or 'nothing'}.",
        "updating": f"{changed} an earlier run's model. The report has the figures before and after."
        if changed
        else None,
    }


def _of_evaluation(run: Json, spec: Spec) -> dict[str, str | None]:
    test, examples = run["test"], examples_in(run)
    held = run["external"]
    by_site, by_group = (test or {}).get("bySite"), (test or {}).get("byGroup")
    shown = [one for one in figures_in(test) if test.get(one.key) is not None] if test else []
    methods = {
        f"heatmaps by {(run['monitor'] or {}).get('method', 'Grad-CAM')}, checked by deletion": run["monitor"],
        "concepts, with TCAV scores and the effects of painting them over": run["concepts"],
        "the tracing of mistakes to sites": run["provenance"],
    }
    checks = {
        "a check of whether the site gives away the label": run.get("confounding"),
        "a search for shortcuts, by editing images": run.get("shortcutSearch"),
        "cross-validation": run.get("crossValidation"),
        "training without each site in turn": run.get("leaveOneSiteOut"),
    }
    concerns = [finding.sentence for finding in findings_of(run) if finding.is_concern]
    explained, checked = (listing((name for name, done in kinds.items() if done), 9) for kinds in (methods, checks))
    return {
        "measures": f"The measures are {listing((one.name for one in shown), 9)}." if shown else None,
        "uncertainty": "The ranges are 95% confidence intervals for other patients of the same sites. They leave out "
        "how the model would vary with another seed."
        if test and test.get("intervals")
        else None,
        "performance": test and f"On {test['images']:,} test {examples}: {_figures(shown, test)}.",
        "by_site_method": "The test figures were computed at each site, and pooled." if by_site else None,
        "by_site": by_site and _by(by_site, test, "By site", leading_figures(test)[0].key),
        "groups": by_group
        and " ".join(_by(own, test, f"By {name}", by_group_figure(test).key) for name, own in by_group.items()),
        "external": held
        and f"At {listing(run['heldOut'], MAX_LISTED)}, which neither trained nor validated, on {held['images']:,} "
        f"{examples}: {_figures(leading_figures(held), held)}.",
        "explanations": f"The run has {explained}." if explained else None,
        "robustness": f"The run had {checked}." if checked else None,
        "concerns": " ".join(concerns) or None,
    }


def _figures(figures: list[Figure], metrics: Json) -> str:
    return "; ".join(f"{one.name} {one.with_interval(metrics)}" for one in figures)


def _by(parts: Json, test: Json, title: str, key: str) -> str:
    figure = figure_in(test, key)
    values = (f"{name} {figure.with_interval(own)}" for name, own in parts.items())
    return f"{title}, {figure.name}: {listing(values, MAX_LISTED)}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else noun + 's'}"
