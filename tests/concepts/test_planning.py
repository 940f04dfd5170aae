"""The check of a site's foundation models, which comes before training."""

import pytest

from fedcore.analyses.concepts.planning import NameModels
from fedcore.core.errors import InputError
from fedcore.spec.concepts import ConceptModels, ConceptSpec
from tests.transformers_at_hand import saved


def checked(kind):
    spec = ConceptSpec(segmenter="slic", models=ConceptModels(embedder=f"ours/{kind}"))
    return NameModels(spec=spec).run(None)


@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers"])
def test_a_dinov2_with_or_without_registers_may_be_the_embedder(tmp_path, monkeypatch, kind):
    model = saved(kind, tmp_path, monkeypatch)
    assert checked(kind).features == model.config.hidden_size


def test_an_embedder_of_another_kind_is_refused(tmp_path, monkeypatch):
    saved("vit", tmp_path, monkeypatch)
    with pytest.raises(InputError, match='of the kind "vit"'):
        checked("vit")
