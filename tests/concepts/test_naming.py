import numpy as np

from fedcore.analyses.concepts.naming import WordSimilarities, built_in_vocabulary, namings_of


def test_a_word_near_everything_loses_a_box_makes_no_object_and_an_unseen_concept_has_no_name():
    means = np.array([[0.10, 0.09, 0.01, 0.2], [0.10, 0.01, 0.09, 0.0], [0, 0, 0, 0]])  # the last column is the class
    sums = means * [[2], [5], [0]]
    total = WordSimilarities(cut_out=sums, in_box=sums + np.array([0, 0, 0, 9]), segments=np.array([2, 5, 0]))
    wheel, sky, unseen = namings_of(total, np.zeros(3, int), ["shadow", "wheel", "sky"])
    assert ([word for word, _ in wheel.words], wheel.kind) == (["wheel", "shadow", "sky"], "object")
    assert (sky.words[0][0], sky.kind, unseen) == ("sky", "context", None)


def test_the_built_in_vocabulary_has_plain_words_once_each():
    words = built_in_vocabulary()
    assert len(set(words)) == len(words) > 100
    assert all(word and word == word.strip() and "#" not in word for word in words)
