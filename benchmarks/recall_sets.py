"""Notes and questions for measuring recall: ours, and those in a file that the caller names."""

import json
import random
from pathlib import Path
from typing import NamedTuple


class Question(NamedTuple):
    text: str
    evidence: frozenset[int]  # places among its store's notes


class Store(NamedTuple):
    """What one author writes in one context, in order."""

    notes: list[str]
    questions: list[Question]

    def keeping(self, places: list[int]) -> Store:
        """Those notes, in that order, and the questions that one of them answers."""
        moved = {old: new for new, old in enumerate(places)}
        questions = [
            Question(text, frozenset(moved[place] for place in evidence if place in moved))
            for text, evidence in self.questions
        ]
        return Store([self.notes[place] for place in places], [each for each in questions if each.evidence])

    def shuffled(self) -> Store:
        """Every note's neighbours are then unrelated to it."""
        return self.keeping(random.Random(0).sample(range(len(self.notes)), len(self.notes)))

    def sample(self, size: int, rng: random.Random) -> Store:
        """So many notes, of which about a third answer some question."""
        places = {min(question.evidence) for question in rng.choices(self.questions, k=size // 3 + 1)}
        others = [place for place in range(len(self.notes)) if place not in places]
        return self.keeping(sorted([*places, *rng.sample(others, min(len(others), size - len(places)))]))


def from_file(path: Path) -> list[Store]:
    data = json.loads(path.read_bytes())
    if isinstance(data, list):
        asked = [[each for each in talk["questions"] if each["evidence"]] for talk in data]
        return [
            Store(talk["turns"], [Question(each["question"], frozenset(each["evidence"])) for each in some])
            for talk, some in zip(data, asked, strict=True)
        ]
    places = {note["id"]: place for place, note in enumerate(data["notes"])}
    questions = [
        Question(each["text"], frozenset(places[name] for name in each["evidence"]))
        for each in data["questions"]
    ]
    return [Store([note["text"] for note in data["notes"]], questions)]


def coding_notes() -> Store:
    """Notes of our own, model-labelled."""
    return _parsed(_text("coding_notes.txt"))


def other_languages() -> dict[str, Store]:
    """Ten notes of our own in each of five languages, model-labelled."""
    sections = (section.partition("\n") for section in _text("other_languages.txt").split("\n= ")[1:])
    return {language: _parsed(lines) for language, _, lines in sections}


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _parsed(text: str) -> Store:
    notes: list[str] = []
    evidence: dict[str, set[int]] = {}
    for line in text.splitlines():
        if line.startswith("? "):
            evidence.setdefault(line[2:], set()).add(len(notes) - 1)
        elif line and not line.startswith("#"):
            notes.append(line)
    return Store(notes, [Question(question, frozenset(places)) for question, places in evidence.items()])
