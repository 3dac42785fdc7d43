"""Makes a prompt fit by shortening the row's text, and never the template around it."""

import bisect
from collections.abc import Callable, Mapping

from rowmill.errors import PromptError
from rowmill.text.tokenizer import Tokenizer

_SLACK = 4  # tokens that may merge where a field meets the template


def fit(
    tokenizer: Tokenizer,
    build: Callable[[Mapping[str, str]], list[int]],
    values: Mapping[str, str],
    limit: int,
) -> tuple[list[int], bool]:
    """The ids of `build(values)` within `limit`, and whether anything was cut.

    The longest value loses its end. Only if the others leave it no room are they cut too, all
    to the same number of tokens. The work grows with the limit, not with the values.
    """
    most = limit + _SLACK
    ends = {k: tokenizer.token_ends(v, most + 1) for k, v in values.items() if len(v) > 8 * most}
    if all(len(found) <= most for found in ends.values()):
        ids = build(values)
        if len(ids) <= limit:
            return ids, False
    ends |= {k: tokenizer.token_ends(v, most + 1) for k, v in values.items() if k not in ends}

    def cut(name: str, tokens: int) -> str:
        found = ends[name]
        if tokens >= len(found):
            return values[name] if len(found) <= most else values[name][: found[-1]]
        return values[name][: found[tokens - 1]] if tokens else ""

    if values:
        longest = max(values, key=lambda name: (len(ends[name]), len(values[name])))
        others = {name: cut(name, most + 1) for name in values}
        room = limit - len(build(others | {longest: ""}))
        tokens = min(room + 1, len(ends[longest]) - 1) if room > 0 else 0
        while tokens > 0:
            ids = build(others | {longest: cut(longest, tokens)})
            if len(ids) <= limit:
                return ids, True
            # A field that the prompt uses several times gives up that many tokens for each.
            tokens = min(tokens - 1, tokens * room // (len(ids) - limit + room) + 1)

    def capped(tokens: int) -> list[int]:
        return build({name: cut(name, tokens) for name in values})

    cap = bisect.bisect_right(range(most), limit, key=lambda tokens: len(capped(tokens))) - 1
    if cap < 1:
        raise PromptError(
            f"The prompt takes {len(capped(0)):,} tokens without the row's text, which leaves it "
            f"no room within the limit of {limit:,}. Raise --max-input-tokens."
        )
    return capped(cap), True
