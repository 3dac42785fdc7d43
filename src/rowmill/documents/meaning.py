"""The embedding model by which sentences are matched to questions. It runs in this process."""

import logging
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rowmill.documents.wording import ANSWERED
from rowmill.errors import RefusedError
from rowmill.executors.answering import answer_list
from rowmill.executors.executor import Executor
from rowmill.jobs.progress import ProgressBar
from rowmill.models.hub import locate, on_disk
from rowmill.models.kinds import DEFAULT_EMBEDDING_MODEL
from rowmill.models.sentence_config import read_sentence_config
from rowmill.options import Options
from rowmill.planning.launch import open_loaded
from rowmill.tasks.embedding import EmbeddingTask
from rowmill.text.template import RowTemplate

log = logging.getLogger(__name__)

Vectors = NDArray[np.float32]

WORDS_ONLY = "none"  # as --embedding-model
_AT_ONCE = 256  # texts, between two signs of progress


@contextmanager
def open_meanings(options: Options) -> Iterator["Meanings | None"]:
    """None if only words can be matched. A model that the user named must load."""
    model = options.embedding_model or DEFAULT_EMBEDDING_MODEL
    if model == WORDS_ONLY:
        log.info("Only words are matched, so synonyms will be missed.")
        yield None
        return
    if on_disk(model) is None:
        log.info(
            "Matching by meaning needs a download of %s%s. --embedding-model none does without.",
            *(model, " (90 MB)" * (model == DEFAULT_EMBEDDING_MODEL)),
        )
    own = Options(model=model, devices=("cpu",), threads=options.threads)
    with ExitStack() as stack:
        meanings = None
        try:
            prompts = read_sentence_config(locate(model, embeds=True)).prompts
        except RefusedError as error:
            if options.embedding_model is not None:
                raise
            log.warning("Only words are matched, so synonyms will be missed. %s", error)
        else:
            executor = stack.enter_context(open_loaded(own, own.engine_settings()))
            meanings = Meanings(executor, own, tuple(prompts))
        yield meanings


class Meanings:
    def __init__(self, executor: Executor, options: Options, prompts: Sequence[str]) -> None:
        self.name = options.model
        self._executor = executor
        self._options = options
        self._prompts = prompts

    def of_sentences(self, texts: Sequence[str]) -> Vectors:
        return self._embed(texts, "sentences", ("document", "passage"))

    def of_questions(self, texts: Sequence[str]) -> Vectors:
        return self._embed(texts, "questions", ("query",))

    def similarities(self, sentences: Vectors, question: Vectors) -> NDArray[np.float64]:
        """Each model has its own range of cosines. Here, 0 is usual for a sentence on another
        subject, and 1 for one that answers the question in other words.
        """
        unrelated, related = self._scale
        cosines: NDArray[np.float64] = np.einsum("td,d->t", sentences, question).astype(float)
        return (cosines - unrelated) / max(related - unrelated, 0.01)

    @cached_property
    def _scale(self) -> tuple[float, float]:
        texts, questions = zip(*ANSWERED, strict=True)
        cosines = np.einsum("td,qd->tq", self.of_sentences(texts), self.of_questions(questions))
        own = np.eye(len(texts), dtype=bool)
        return float(cosines[~own].mean()), float(cosines[own].mean())

    def _embed(self, texts: Sequence[str], unit: str, prompts: Sequence[str]) -> Vectors:
        """Each has length one. A text that the model cannot embed gets zeros."""
        prompt = next((name for name in prompts if name in self._prompts), None)
        task = EmbeddingTask(RowTemplate("{text}"), replace(self._options, prompt_name=prompt))
        found: dict[int, Vectors] = {}
        with ProgressBar(len(texts), unit=unit) as progress:
            for start in range(0, len(texts), _AT_ONCE):
                items = [(text,) for text in texts[start : start + _AT_ONCE]]
                for number, row in enumerate(answer_list(self._executor, task, items), start):
                    if row["error"] is None:
                        found[number] = np.frombuffer(b64decode(row["embedding"]), "<f4")
                progress.advance(len(items))
        vectors = np.zeros((len(texts), max(map(len, found.values()), default=1)), np.float32)
        for number, vector in found.items():
            vectors[number] = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vectors
