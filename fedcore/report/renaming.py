"""A user's own name for a concept, in a finished run's dictionary, summary and report."""

from pathlib import Path

from fedcore.concepts.dictionary import FILE
from fedcore.errors import InputError, suggestion
from fedcore.report.folder import read_dictionary, rebuild_report

LONGEST = 200


def rename(folder: Path, concept: str, name: str) -> str | None:
    """An empty `name` goes back to the vocabulary's. Gives the name that now stands."""
    dictionary, name = read_dictionary(folder), name.strip()
    if concept not in dictionary.ids:
        raise InputError(f'The run in {folder} found no concept "{concept}". {suggestion(concept, dictionary.ids)}')
    if len(name) > LONGEST or not name.isprintable():
        raise InputError(f"A name is one line of up to {LONGEST} characters. Give another.")
    renamed = {other: given for other, given in (dictionary.renamed | {concept: name}).items() if given}
    (dictionary := dictionary.model_copy(update={"renamed": renamed})).save(folder / FILE)
    rebuild_report(folder)  # which takes the names from the dictionary, also after a crash here
    return dictionary.name_of(concept)
