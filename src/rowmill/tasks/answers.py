"""From a request's result to fields: the label that won, the sample to pick, the parsed value."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rowmill.engine.request import Result, Sample
from rowmill.errors import PromptError
from rowmill.options import Pick
from rowmill.tasks.picking import pick
from rowmill.tasks.task import Fields
from rowmill.tasks.verdicts import Verdict
from rowmill.text.labels import match_label


@dataclass(frozen=True)
class Answers:
    """Every row gets the same fields, null where empty."""

    labels: tuple[str, ...] = ()
    scored: bool = False  # the labels are scored, and nothing is generated
    schema: str | None = None
    n: int = 1
    pick: Pick = "first"
    truncates: bool = False
    thinks: bool = False
    checks: bool = True  # a value is checked against its schema; the mock's values are not
    confined: bool = True  # our own grammar shaped the text; an endpoint's is checked whole
    keeps_samples: bool = False  # adds the Sample objects, as `picked` and `drawn`

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        probs = "label_probs" if self.scored else None
        return (Verdict(self.labels, probs=probs),) if self.labels else ()

    @cached_property
    def fields(self) -> tuple[str, ...]:
        applies = {
            "llm_output": True,
            "thoughts": self.thinks and not self.scored,
            "predicted_label": self.labels,
            "label_probs": self.scored,
            "parsed": self.schema,
            "samples": self.n > 1,
            "finish_reason": True,
            "truncated": self.truncates,
            "error": True,
        }
        return tuple(name for name, wanted in applies.items() if wanted)

    def of(self, result: Result, truncated: bool = False, thoughts: Sequence[str] = ()) -> Fields:
        fields: Fields = dict.fromkeys(self.fields)
        if result.error is not None:
            return fields | {"finish_reason": "error", "error": result.error}
        if self.truncates:
            fields["truncated"] = truncated
        if self.scored:
            if (best_label := result.chosen_label) is None:
                probs = result.label_probs
                best_label = probs.index(max(probs))
                fields["label_probs"] = dict(zip(self.labels, probs, strict=True))
            fields["llm_output"] = fields["predicted_label"] = self.labels[best_label]
            fields["finish_reason"] = "stop"
            return fields
        if self.n > 1:
            fields["samples"] = [
                {"text": s.text, "logprob": s.logprob, "finish_reason": s.finish_reason}
                for s in result.samples
            ]
        best = self._best(result.samples)
        if thoughts:
            fields["thoughts"] = thoughts[result.samples.index(best)] or None
        if self.keeps_samples:
            fields |= {"picked": best, "drawn": result.samples}
        return fields | self._read(best)

    def _best(self, samples: Sequence[Sample]) -> Sample:
        """Unless the first is wanted, a sample that can be used beats any that cannot."""
        if len(samples) == 1 or self.pick == "first":
            return samples[0]
        usable = [sample for sample in samples if self._usable(sample)] or samples
        return usable[pick(usable, self.pick)]

    def _usable(self, sample: Sample) -> bool:
        fields = self._read(sample)
        return "error" not in fields and fields.get("predicted_label", "") is not None

    def _read(self, sample: Sample) -> Fields:
        fields: Fields = {"llm_output": sample.text, "finish_reason": sample.finish_reason}
        if self.labels:
            fields["predicted_label"] = match_label(sample.text, self.labels)
        elif self.schema:
            from rowmill.text.schema import cut_strings, parse_output

            try:
                schema = self.schema if self.checks else None
                fields["parsed"] = parse_output(
                    sample.text, sample.finish_reason, schema, confined=self.confined
                )
                if schema and cut_strings(fields["parsed"], schema):  # at a maxLength
                    fields["finish_reason"] = "length"
            except PromptError as error:
                fields |= {"finish_reason": "error", "error": str(error)}
        return fields
