"""With many classes and sites, the size of the figures grows with the examples, not with the classes squared."""

import json

import numpy as np

from fedcore.analyses.evaluation.metrics import Metrics, metrics_of_cases
from fedcore.analyses.evaluation.summary import confusion_cells, of_evaluation
from fedcore.analyses.evaluation.workflow import Evaluation, EvaluationResult
from fedcore.bus.codec import pack, unpack
from tests.evaluation.cases import cases_of


def figures(classes, examples):
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(examples, classes)), random.integers(0, classes, examples)
    pairs, counts = np.unique(np.stack([labels, logits.argmax(axis=1)], axis=1), axis=0, return_counts=True)
    return metrics_of_cases(cases_of(logits, labels)), np.column_stack([pairs, counts]).tolist()


def written(one, sites):
    test = EvaluationResult(**dict(one), by_site={f"site-{number}": one for number in range(sites)})
    evaluation = Evaluation(test=test, personalised=None, external=None)
    return of_evaluation(evaluation, [str(label) for label in range(len(one.classes))])["test"]


def test_a_thousand_classes_at_twenty_sites_keep_every_count_in_little_room():
    one, cells = figures(1000, 100)
    test = written(one, 20)
    assert len(json.dumps(test)) < 1000 * 500 + 20 * 100 * 500  # 500 bytes for a class, and for a site's example
    assert len(pack(one)) < 1000 * 150
    assert test["confusionCells"] == confusion_cells(test["bySite"]["site-19"]) == cells
    assert (len(test["byClass"]), len(test["bySite"]["site-0"]["byClass"])) == (1000, len({row[0] for row in cells}))


def test_few_classes_keep_whole_matrices_at_any_number_of_sites():
    one, cells = figures(30, 40)
    own = written(one, 300)["bySite"]["site-0"]
    assert (np.shape(own["confusion"]), len(own["byClass"]), confusion_cells(own)) == ((30, 30), 30, cells)
    assert "confusionCells" not in own


def test_figures_that_were_stored_with_a_whole_matrix_are_read():
    one, _ = figures(3, 20)
    stored = {name: part for name, part in one if name != "cells"} | {"confusion": one.confusion}
    assert unpack(Metrics, pack(stored)) == one
