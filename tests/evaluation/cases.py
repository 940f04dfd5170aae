"""Simulated predictions whose true figures are known, and their metrics as three sites would add them up."""

import numpy as np

from fedcore.analyses.evaluation.metrics import ScoreSummary, has_repeats, metrics_of
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.multiclass import Cases, Scores
from fedcore.problems.ranking import MAX_SPLITS, histogram
from fedcore.protocol.sums import added, check


def cases_of(logits, labels, patients=None):
    return Cases(np.asarray(logits, float), labels, np.arange(len(labels)) if patients is None else patients)


def patients_of(random, patients, images, correlation=0.7, prevalence=0.4, separation=1.5):
    """Two classes. A patient has one label, and their images' scores share this much of their variance."""
    labels, who = (random.random(patients) < prevalence).astype(int), np.repeat(np.arange(patients), images)
    noise = correlation**0.5 * random.normal(size=patients)[who] + (1 - correlation) ** 0.5 * random.normal(
        size=len(who)
    )
    margins = separation * (labels[who] - 0.5) + noise
    return Cases(np.stack([np.zeros(len(who)), margins], axis=1), labels[who], who)


def summed_metrics(cases, positive=None):
    classes, at = cases.logits.shape[1], [cases.patients % 3 == site for site in range(3)]
    sites = [Cases(cases.logits[own], cases.labels[own], cases.patients[own], cases.decision) for own in at]
    replies = [Scores.of(site.logits, site.labels, site.patients, site.decision) for site in sites]
    for reply in replies:
        check(reply, Scores.zero(classes))
    ranking = (total := added(Scores.zero(classes), replies)).ranking()
    for passes in range(MAX_SPLITS):
        if not len((bins := ranking.to_split(classes, passes)).lows):
            break
        ranking = ranking.refined(bins, sum(histogram(bins, site.scores, site.is_positive) for site in sites))
    influences = Influences.of(total.tally.confusion, ranking)
    products = added(Products.zero(classes), map(influences.products, sites)) if has_repeats(total) else None
    return metrics_of(ScoreSummary.of(total, ranking, products), positive, ranking)
