"""Compares an episode's final answer with the task's answers."""

import re
import string
import unicodedata
from collections import Counter

from agent_rl_proto.records import Episode, Task

_ARTICLES = {"a", "an", "the"}
# Dropping these would make -5 equal 5, and 3.5 equal 35.
_INSIDE_A_NUMBER = re.compile(r"((?<!\w)-(?=[$€£¥]?\.?\d)|(?<![^\W\d])(?<!\.)\.(?=\d)|(?<=\d)/(?=\d))")


def exact_match(episode: Episode, task: Task) -> float:
    """1 if the answer equals one of the task's, apart from case, punctuation and articles."""
    answer = normalised_words(episode.answer or "")
    return float(bool(answer) and any(answer == normalised_words(gold) for gold in task.answers))


def f1(episode: Episode, task: Task) -> float:
    """The best word-overlap F1 between the answer and one of the task's."""
    answer = Counter(normalised_words(episode.answer or ""))
    golds = [Counter(normalised_words(gold)) for gold in task.answers]
    return max((2 * (answer & gold).total() / (answer.total() + gold.total()) for gold in golds if gold), default=0.0)


def normalised_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    pieces = _INSIDE_A_NUMBER.split(text)
    pieces[::2] = ["".join(char for char in piece if not _is_punctuation(char)) for piece in pieces[::2]]
    words = "".join(pieces).split()
    # An answer such as "A" or "+" is all there is to compare, so it stays.
    return [word for word in words if word not in _ARTICLES] or words or text.split()


def _is_punctuation(char: str) -> bool:
    return char in string.punctuation or unicodedata.category(char).startswith("P")
