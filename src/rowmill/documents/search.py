"""Ranks the sentences of documents for each question, by their words and by their meaning."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from rowmill.documents.meaning import Meanings
from rowmill.documents.passages import Passage, ScoredSentence, Sentence, split
from rowmill.documents.words import WordIndex
from rowmill.formats.documents.reading import Document

log = logging.getLogger(__name__)

MAX_EMBEDDED = 100_000  # distinct sentences; their vectors take 150 MB
WORD_WEIGHT = 0.02  # of a BM25 score, beside a similarity
MOST_CANDIDATES = 8
LEAST_SIMILARITY = 0.6  # for any candidate but the best

_RANKED = 256  # sentences, whose passages fill any prompt that is worth making
_FEWEST_PASSAGES = 3
_WEAKEST = 0.5  # of the best score; past the first few, a passage below it is noise


@dataclass(frozen=True, slots=True)
class Findings:
    """Each is best first."""

    candidates: tuple[ScoredSentence, ...]  # the sentences that are worth a model's look
    passages: tuple[Passage, ...]


def search(
    documents: Sequence[Document],
    questions: Sequence[str],
    meanings: Meanings | None,
    passage_characters: int,
) -> list[Findings]:
    """What is found for a question does not depend on the others. If nothing stands out, it is
    the opening.
    """
    passages, everything = split(documents, passage_characters)
    sentences = list(_distinct(everything))
    texts = [sentence.evidence for sentence in sentences]
    if meanings is not None and len(texts) > MAX_EMBEDDED:
        log.warning(
            "There are %s sentences, and past %s only words are matched.",
            *(f"{len(texts):,}", f"{MAX_EMBEDDED:,}"),
        )
        meanings = None
    if meanings is not None:
        vectors, asked = meanings.of_sentences(texts), meanings.of_questions(questions)
    found = []
    with closing(WordIndex(texts)) as words:
        for at, question in enumerate(questions):
            similar = None if meanings is None else meanings.similarities(vectors, asked[at])
            scores = WORD_WEIGHT * words.scores(question) + (0 if similar is None else similar)
            best = np.argsort(-scores, kind="stable")[:_RANKED]
            if similar is None and scores.any() and len(texts) > MOST_CANDIDATES:
                best = best[scores[best] > 0]
            ranked = [
                ScoredSentence(
                    sentences[n], float(scores[n]), None if similar is None else float(similar[n])
                )
                for n in best.tolist()
            ]
            found.append(Findings(_candidates(ranked), _passages(ranked, passages)))
    return found


def _distinct(sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """A footer on every page would take all the places."""
    seen = set()
    for sentence in sentences:
        if (key := (sentence.document, sentence.evidence)) not in seen:
            seen.add(key)
            yield sentence


def _candidates(ranked: Sequence[ScoredSentence]) -> tuple[ScoredSentence, ...]:
    return tuple(
        match
        for place, match in enumerate(ranked[:MOST_CANDIDATES])
        if place == 0 or match.similarity is None or match.score >= LEAST_SIMILARITY
    )


def _passages(ranked: Sequence[ScoredSentence], passages: Sequence[Passage]) -> tuple[Passage, ...]:
    chosen: dict[int, Passage] = {}
    for match in ranked:
        if len(chosen) >= _FEWEST_PASSAGES and match.score < _WEAKEST * ranked[0].score:
            break
        chosen[match.sentence.passage] = passages[match.sentence.passage]
    return tuple(chosen.values())
