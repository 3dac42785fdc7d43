"""The fields that a job adds to a row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rowmill.engine.request import Result, Sample
from rowmill.errors import PromptError
from rowmill.tasks.picking import Pick, pick
from rowmill.text.labels import match_label

# ASCII, so that SQLite can hold any string, a lone surrogate included.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Answer(NamedTuple):
    """What a worker says of a row. A named tuple, since it is pickled for every row."""

    fields: str  # a JSON object, as the journal keeps it
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    output_tokens: int = 0


def counted(fields: dict[str, Any], results: Sequence[Result]) -> Answer:
    prompt = computed = output = 0
    for result in results:
        prompt += result.prompt_tokens
        computed += result.computed_prompt_tokens
        for sample in result.samples:
            output += len(sample.token_ids)
    return Answer(to_json(fields), prompt, computed, output)


@dataclass(frozen=True)
class Answers:
    """How a Result becomes fields. Every row gets the same ones, null where empty."""

    labels: tuple[str, ...] = ()
    scored: bool = False  # the labels are scored, and nothing is generated
    parse: bool = False  # the text follows a schema
    n: int = 1
    pick: Pick = "first"
    truncates: bool = False

    @cached_property
    def fields(self) -> tuple[str, ...]:
        applies = {
            "llm_output": True,
            "predicted_label": self.labels,
            "label_probs": self.scored,
            "parsed": self.parse,
            "samples": self.n > 1,
            "finish_reason": True,
            "truncated": self.truncates,
            "error": True,
        }
        return tuple(name for name, wanted in applies.items() if wanted)

    def failure(self, message: str) -> dict[str, Any]:
        return dict.fromkeys(self.fields) | {"finish_reason": "error", "error": message}

    def of(self, result: Result, truncated: bool = False) -> dict[str, Any]:
        if result.error is not None:
            return self.failure(result.error)
        fields: dict[str, Any] = dict.fromkeys(self.fields)
        if self.truncates:
            fields["truncated"] = truncated
        if self.scored:
            probs = result.label_probs
            fields["llm_output"] = fields["predicted_label"] = self.labels[probs.index(max(probs))]
            fields["label_probs"] = dict(zip(self.labels, probs, strict=True))
            fields["finish_reason"] = "stop"
            return fields
        if self.n > 1:
            fields["samples"] = [
                {"text": s.text, "logprob": s.logprob, "finish_reason": s.finish_reason}
                for s in result.samples
            ]
        return fields | self._read(self._best(result.samples))

    def _best(self, samples: Sequence[Sample]) -> Sample:
        """Unless the first is wanted, a sample that can be used beats any that cannot."""
        if len(samples) == 1 or self.pick == "first":
            return samples[0]
        usable = [sample for sample in samples if self._usable(sample)] or samples
        return usable[pick(usable, self.pick)]

    def _usable(self, sample: Sample) -> bool:
        fields = self._read(sample)
        return "error" not in fields and fields.get("predicted_label", "") is not None

    def _read(self, sample: Sample) -> dict[str, Any]:
        fields: dict[str, Any] = {"llm_output": sample.text, "finish_reason": sample.finish_reason}
        if sample.finish_reason == "error":
            fields["error"] = "The model could not choose a next token under these settings."
        elif self.labels:
            fields["predicted_label"] = match_label(sample.text, self.labels)
        elif self.parse:
            from rowmill.text.schema import parse_output

            try:
                fields["parsed"] = parse_output(sample.text, sample.finish_reason)
            except PromptError as error:
                fields |= {"finish_reason": "error", "error": str(error)}
        return fields
