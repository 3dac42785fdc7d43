"""Before the model loads: what each question will see, or why it cannot be put."""

import datetime
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rowmill.documents.examples import unquoted
from rowmill.documents.meaning import open_meanings
from rowmill.documents.parts import is_general, needs_all
from rowmill.documents.prompting import (
    Inquiry,
    Prompter,
    Reading,
    model_context,
    passage_characters,
)
from rowmill.documents.search import Findings, search
from rowmill.documents.task import Asked, DocumentTask
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.documents.reading import Document
from rowmill.jobs.wording import count
from rowmill.models.config import read_config
from rowmill.models.hub import locate, plain_name
from rowmill.models.kinds import embeds_only, is_encoder
from rowmill.options import Options
from rowmill.planning.fit import check_fits
from rowmill.tasks.shots import Shot
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4  # for progress, where the tokens have not been counted


@dataclass(frozen=True)
class Prepared:
    task: DocumentTask
    findings: Mapping[str, Findings]  # by each question or example that was searched for
    shared_tokens: int  # of the documents, if any prompt has them whole
    sharing: int  # the questions whose prompts have the documents whole
    tokens_in_parts: int  # roughly

    def tokens_to_read(self, workers: int) -> int:
        """Each worker with a question reads the documents once."""
        return self.shared_tokens * min(workers, self.sharing) + self.tokens_in_parts


def prepare(
    inquiry: Inquiry,
    documents: Sequence[Document],
    texts: Sequence[str],
    examples: Sequence[Shot],
    date: datetime.date,
    *,
    plans: bool = False,
) -> Prepared:
    """What a question sees depends on that question alone.

    With `plans`, this machine's memory is not checked, since a plan may be for another.
    """
    options, check = inquiry.options, inquiry.check
    folder = locate(options.model, weights=False)
    if is_encoder(read_config(folder)):
        raise embeds_only(plain_name(options.model))
    reading, tokenizer = Reading.of(inquiry, documents, model_context(folder)), Tokenizer(folder)
    encoder = PromptEncoder(tokenizer, date=date, thinking=False if check else None)
    prompter = Prompter(reading, encoder, check)
    fits, failed = _fitting(prompter, texts)
    too_long = [text for text, whole in fits.items() if not whole]
    if too_long and inquiry.whole:
        raise RefusedError(
            f"{reading.too_long}. Leave out --whole to answer from the passages that bear on each "
            "question, or allow more tokens, as with a model that has a longer context."
        )
    in_parts = 0 if check else sum(map(needs_all, too_long))
    _warn_of_length(reading, len(too_long) - in_parts, in_parts)
    sharing = 0 if check else len(fits) - len(too_long)
    shared = prompter.whole_tokens if sharing else 0
    if not plans:
        _check_cache_fits(options, shared or min(prompter.whole_tokens, reading.budget))

    searched = [text for text in fits if check or not is_general(text)]
    findings: dict[str, Findings] = {}
    if searched := list(dict.fromkeys([*searched, *unquoted(examples)])):
        characters = passage_characters(tokenizer, reading.text, reading.budget)
        with open_meanings(options) as meanings:
            found = search(documents, searched, meanings, characters)
        findings = dict(zip(searched, found, strict=True))
    asked = {text: Asked(text, fits[text], findings.get(text, Findings((), ()))) for text in fits}
    task = DocumentTask(inquiry, reading, {**failed, **asked})
    tokens_in_parts = in_parts * len(reading.text) // _CHARACTERS_A_TOKEN
    return Prepared(task, findings, shared, sharing, tokens_in_parts)


def _fitting(
    prompter: Prompter, texts: Sequence[str]
) -> tuple[dict[str, bool], dict[str, PromptError]]:
    """Whether each question fits with the whole documents; and those that cannot be put at all."""
    fits, failed = {}, {}
    for text in filter(None, dict.fromkeys(texts)):
        try:
            fits[text] = prompter.fits_whole(text)
        except PromptError as error:
            failed[text] = error
    if not fits:
        raise RefusedError(str(next(iter(failed.values()), "Every question is empty.")))
    return fits, failed


def _warn_of_length(reading: Reading, from_passages: int, in_parts: int) -> None:
    if from_passages:
        log.warning(
            "%s, so the passages that bear on it were chosen, for %s. "
            "Each answer says where they are; --whole refuses instead.",
            *(reading.too_long, count(from_passages, "question")),
        )
    if in_parts:
        about = count(in_parts, "question")
        log.warning("%s, so it is read in parts, for %s about the whole.", reading.too_long, about)


def _check_cache_fits(options: Options, tokens: int) -> None:
    try:
        check_fits(options.engine_settings(), options.devices, context=tokens + 1)
    except RefusedError as error:
        raise RefusedError(
            f"{error} Or answer from passages, with a --max-input-tokens below {tokens:,}."
        ) from error
