"""Simulated predictions whose true figures are known, and their metrics as three sites would add them up."""

from dataclasses import replace

import numpy as np

from fedcore.analyses.evaluation.error_figures import ErrorSummary
from fedcore.analyses.evaluation.metrics import ScoreSummary, are_correlated, metrics_of, metrics_of_errors
from fedcore.problems.cases import ClassCases
from fedcore.problems.design_effects import Influences
from fedcore.problems.multilabel import LabelCases
from fedcore.problems.ordinal import GradeCases
from fedcore.problems.ranking import MAX_SPLITS, histogram
from fedcore.problems.regression import Errors, ValueCases
from fedcore.problems.scores import Scores
from fedcore.protocol.sums import added, check


def cases_of(logits, labels, patients=None):
    return ClassCases(np.asarray(logits, float), labels, np.arange(len(labels)) if patients is None else patients)


def patients_of(random, patients, images, correlation=0.7, prevalence=0.4, separation=1.5):
    """Two classes. A patient has one label, and their images' scores share this much of their variance."""
    labels, who = (random.random(patients) < prevalence).astype(int), np.repeat(np.arange(patients), images)
    noise = correlation**0.5 * random.normal(size=patients)[who] + (1 - correlation) ** 0.5 * random.normal(
        size=len(who)
    )
    margins = separation * (labels[who] - 0.5) + noise
    return ClassCases(np.stack([np.zeros(len(who)), margins], axis=1), labels[who], who)


def noise_of(random, patients, images, columns=1, correlation=0.7):
    """Each example's patient, and standard normal numbers that share this much of their variance within a patient."""
    who = np.repeat(np.arange(patients), images)
    shared, own = random.normal(size=(patients, columns))[who], random.normal(size=(len(who), columns))
    return who, correlation**0.5 * shared + (1 - correlation) ** 0.5 * own


def labelled_patients(random, patients, images, prevalences=(0.5, 0.3, 0.15), separation=1.5):
    """Several labels, whose scores also share half of their noise with one another."""
    who, noise = noise_of(random, patients, images, len(prevalences) + 1)
    labels = (random.random((patients, len(prevalences))) < prevalences)[who]
    return LabelCases(separation * (labels - 0.5) + (noise[:, :1] + noise[:, 1:]) / 2**0.5, 1.0 * labels, who)


def measured_patients(random, patients, images, error=0.5):
    """A standard normal value for each patient, and unbiased predictions whose error has this standard deviation."""
    who, noise = noise_of(random, patients, images)
    values = random.normal(size=patients)[who]
    return ValueCases(values[:, None] + error * noise, values, who)


def graded_patients(random, patients, images, error=0.8):
    """Four equally common grades. The model names the one that is nearest to a noisy reading."""
    who, noise = noise_of(random, patients, images)
    grades = random.integers(0, 4, patients)[who]
    return GradeCases(-((grades[:, None] + error * noise - np.arange(4)) ** 2), grades, who)


def at_three_sites(cases):
    parts = (cases.patients % 3 == site for site in range(3))
    return [
        replace(cases, logits=cases.logits[own], labels=cases.labels[own], patients=cases.patients[own])
        for own in parts
    ]


def summed(statistic_of, cases):
    zero = statistic_of(replace(cases, logits=cases.logits[:0], labels=cases.labels[:0], patients=cases.patients[:0]))
    for reply in (replies := list(map(statistic_of, at_three_sites(cases)))):
        check(reply, zero)
    return added(zero, replies)


def summed_metrics(cases, positive=None):
    if isinstance(cases, ValueCases):
        return metrics_of_errors(ErrorSummary.of(summed(Errors.of, cases)), cases.scale, cases.decision)
    ranking, sites = (total := summed(Scores.of, cases)).ranking(), at_three_sites(cases)
    for passes in range(MAX_SPLITS):
        if not len((bins := ranking.to_split(total.classes, passes)).lows):
            break
        ranking = ranking.refined(bins, sum(histogram(bins, site.scores, site.is_positive) for site in sites))
    products = summed(Influences.of(total.tally, ranking).products, cases) if are_correlated(total) else None
    return metrics_of(ScoreSummary.of(total, ranking, products), positive, ranking)
