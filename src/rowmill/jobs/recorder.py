"""Where every outcome of a run goes: into the journal, and into its counts of tokens."""

import json
from collections.abc import Callable

from rowmill.executors.answering import Outcomes
from rowmill.jobs.job import ANSWERED_BY, Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.label_warnings import SameLabelCheck
from rowmill.jobs.reuse.store import Store


class Recorder:
    """`watch` is given each list of outcomes, before it is committed."""

    def __init__(
        self, job: Job, journal: Journal, store: Store, watch: Callable[[Outcomes], None]
    ) -> None:
        self.prompt_tokens = self.computed_prompt_tokens = self.output_tokens = 0
        self.same_label = SameLabelCheck(job)
        self._has_proxy = job.options.proxy is not None
        self._journal = journal
        self._store = store
        self._watch = watch

    def record(self, outcomes: Outcomes, answerer: str | None) -> None:
        """Their fields are JSON. In a job with a proxy, `answerer` becomes the last of them."""
        end = self._has_proxy and f', "{ANSWERED_BY}": {json.dumps(answerer)}}}'
        for index, (fields, prompt, computed, output) in outcomes:
            self._journal.add(index, fields[:-1] + end if end else fields)
            self.prompt_tokens += prompt
            self.computed_prompt_tokens += computed
            self.output_tokens += output
        self.same_label.watch(outcomes)
        self._watch(outcomes)
        if self._journal.due:
            self.commit()

    def commit(self) -> None:
        """The store first, since a resumed job would not give it the journal's rows."""
        self._store.commit()
        self._journal.commit()
