"""How a cache's memory is shared between the layers that have a window and those that do not."""

from dataclasses import dataclass

MAX_PAGES = 2**26  # so that a slot's number fits an int32
# Short sequences need as many pages of one kind as of the other, and lose what this keeps back.
# Long ones gain it several times over, since few layers are without a window.
_WINDOWED_SHARE = 0.75


@dataclass(frozen=True)
class CacheSplit:
    pages: int  # of the layers without a window
    windowed_pages: int


def split_cache(limit_bytes: int, page_bytes: int, windowed_bytes: int, most: int) -> CacheSplit:
    """`windowed_bytes` is their part of `page_bytes`, and `most` the pages that they could use."""
    plain_bytes = page_bytes - windowed_bytes
    share = _WINDOWED_SHARE if plain_bytes else 1
    windowed = min(most, int(share * (limit_bytes // page_bytes)))
    pages = (limit_bytes - windowed * windowed_bytes) // plain_bytes if plain_bytes else MAX_PAGES
    return CacheSplit(min(pages, MAX_PAGES), windowed)


def most_windowed_pages(window: int, page_size: int, step_tokens: int, sequences: int) -> int:
    """Every sequence's window, one more for a shared prefix, and the tokens of a step."""
    return (sequences + 1) * (window // page_size + 3) + step_tokens // page_size
