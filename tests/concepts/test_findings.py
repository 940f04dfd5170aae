"""What the report says of concepts, by their effects and their stability."""

import pytest

from fedcore.analyses.concepts.section import SECTION, largest_effects


def concept(number, effect, *flags):
    about = {"id": f"mel/{number}", "class": "mel", "source": "found", "name": None, "namedAt": {}, "flags": flags}
    measured = {"effect": effect, "effectInterval": [effect - 0.5, effect + 0.5], "area": 0.3, "support": {"a": 9}}
    return about | measured


def findings_for(concepts):
    run = {"concepts": concepts, "shortcuts": [], "task": "multiclass"}
    return [(one.flag, one.sentence) for one in SECTION.findings(run)]


def test_concepts_without_effect_are_not_put_first():
    concepts = [concept(1, 0.01), concept(2, -0.07), concept(3, 0.2, "unstable")]
    [(flag, sentence)] = findings_for(concepts)
    assert flag == "Not found"
    assert sentence.endswith("Of 3, 2 could be tested, and each adds less than 0.51 logits.")
    assert largest_effects(concepts) == []


def test_a_model_that_relies_on_unstable_concepts_is_not_said_to_rely_on_none():
    [(flag, sentence)] = findings_for([concept(1, 0.01), concept(2, 4.9, "unstable"), concept(3, 2, "unstable")])
    assert flag == "Not tested"
    assert "It does use 2 of the 3, by up to 4.90 logits" in sentence


@pytest.mark.parametrize(("unstable_effect", "which"), [(1.5, "concept"), (4.9, "stable concept")])
def test_the_largest_effect_is_not_claimed_over_an_unstable_concepts(unstable_effect, which):
    found = findings_for([concept(1, 2), concept(2, unstable_effect, "unstable")])
    assert found == [(None, f"The {which} with the largest effect is the pattern mel/1, for class mel.")]
