"""A human study of the concepts' coherence, as a two-alternative forced choice.

Each question sets one concept's segments against segments drawn from its class's other concepts.
The right answers are derived from the run's summary and are not in the sheet, so the sheet gives none away.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fedcore.analyses.evaluation.intervals import wilson
from fedcore.core.errors import InputError
from fedcore.core.files import write_private, write_whole
from fedcore.core.values import Json
from fedcore.data.manifest import uniform
from fedcore.data.readers.tables import rows_of
from fedcore.runs.layout import GALLERIES, private_part
from fedcore.runs.report import Pictures

IN_A_ROW = 4


class Question(NamedTuple):
    concept: str
    answer: str
    rows: dict[str, list[Json]]  # of pictures, by letter


def questions_of(summary: Json) -> list[Question]:
    def shuffled(items: list[Json], key: str, purpose: str) -> list[Json]:
        return sorted(items, key=lambda item: uniform(item[key], f"{summary['model']['sha256']} {purpose}"))

    questions, found = [], [concept for concept in summary["concepts"] if concept["source"] == "found"]
    for concept in shuffled(found, "id", "order"):
        name, own = concept["id"], shuffled(concept["gallery"], "file", "own")[:IN_A_ROW]
        others = [c for c in found if c["class"] == concept["class"] and c["gallery"] and c is not concept]
        mixed = [shuffled(other["gallery"], "file", name)[0] for other in shuffled(others, "id", name)[:IN_A_ROW]]
        if len(own) == len(mixed) == IN_A_ROW:
            is_first = uniform(name, f"{summary['model']['sha256']} side") < 0.5
            rows = {"A": own, "B": mixed} if is_first else {"A": mixed, "B": own}
            questions.append(Question(name, "A" if is_first else "B", rows))
    if not questions:
        raise InputError(
            f"The run has too few pictures for a sheet. It needs a class with {IN_A_ROW + 1} concepts, one of them in "
            f"{IN_A_ROW} images, and sites that allow thumbnails."
        )
    return questions


def write_sheet(summary: Json, folder: Path, page: Path) -> Path:
    """Writes the questions to `page` and a blank CSV form beside it. Returns the form's path."""
    from fedcore.report.page import templates

    form, questions = page.with_suffix(".csv"), questions_of(summary)
    if page.suffix.lower() != ".html":
        raise InputError(f"--out cannot be {page}. Give a name that ends in .html.")
    blank = "question,answer\n" + "".join(f"{number},\n" for number in range(1, len(questions) + 1))
    if form.exists() and form.read_bytes() != blank.encode():
        raise InputError(f"{form} exists, and may hold someone's answers. Give another --out.")
    (pictures := Pictures(folder, summary, embed=True)).check_present()
    shown = [{letter: pictures.with_urls(row) for letter, row in question.rows.items()} for question in questions]
    if any(len(row) < IN_A_ROW for rows in shown for row in rows.values()):
        galleries = private_part(folder, summary) / GALLERIES
        raise InputError(f"{galleries} lacks some pictures. Copy it again from the run that made it.")
    write_private(page, templates().get_template("sheet.html.jinja").render(questions=shown, form=form.name))
    write_whole(form, blank)
    return form


def score_forms(summary: Json, forms: list[Path]) -> Json:
    """Scores the filled-in forms. It treats answers as independent, though those to one question are correlated."""
    from scipy.stats import binomtest

    questions = {str(number): question for number, question in enumerate(questions_of(summary), 1)}
    right, answered = Counter[str](), Counter[str]()
    for form in forms:
        seen = set()
        for line, cells, _ in rows_of(form, "question", "answer"):
            number, answer = cells.get("question", "").strip(), cells.get("answer", "").strip().upper()
            if not answer:
                continue
            if number not in questions or number in seen or answer not in ("A", "B"):
                raise InputError(
                    f"{form}, line {line}: give each question from 1 to {len(questions)} once, with A or B."
                )
            seen.add(number)
            answered[questions[number].concept] += 1
            right[questions[number].concept] += answer == questions[number].answer
    if not (share := wilson(right.total(), answered.total())):
        raise InputError('No question has been answered. Write A or B in the column "answer".')
    return {
        "answers": answered.total(),
        "right": right.total(),
        "share": share.value,
        "interval": [share.low, share.high],
        "p": float(binomtest(right.total(), answered.total(), alternative="greater").pvalue),
        "concepts": {concept: {"answers": answered[concept], "right": right[concept]} for concept in sorted(answered)},
    }
