from collections import defaultdict
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rowmill.backends.torch.fused.tiles import plan_tiles
from rowmill.backends.torch.layout import AttentionKind, QueryRuns

PAGE = 32
FULL = AttentionKind(1, 1, 8)


def query_runs(paths, counts):
    """A path names its sequence's full pages: paths that begin alike share those pages."""
    pages = defaultdict(lambda: len(pages) + 1)
    tables = np.zeros((len(paths), 64), np.int32)
    for run, path in enumerate(paths):
        own = [*path, *[("own", run)] * 8]
        tables[run, : len(own)] = [pages[tuple(own[: i + 1])] for i in range(len(own))]
    count = np.array(counts, np.int32)
    position = np.array([len(path) * PAGE + run % PAGE for run, path in enumerate(paths)], np.int32)
    return QueryRuns(count.cumsum() - count, count, position, tables)


def slots(table, start, stop):
    keys = np.arange(start, stop)
    return (table[keys // PAGE] * PAGE + keys % PAGE).tolist()


def check_cover(queries, plan, tile_tokens, window):
    """Each token reads each of its keys once, and its partial results are merged."""
    owners = np.arange(len(queries.count)).repeat(queries.count)
    positions = queries.position[owners] + np.arange(len(owners)) - queries.first[owners]
    oldest = np.maximum(0, positions + 1 - (window or 2**30))
    read, parts = defaultdict(list), defaultdict(list)
    for first, count, row, start, stop in plan["tiles"]:
        assert count <= tile_tokens
        for token, partial in plan["entries"][first : first + count]:
            seen = max(start, oldest[token]), min(stop, positions[token] + 1)
            read[token] += slots(queries.tables[row], *seen)
            parts[token].append(partial)
    merged = {t: list(range(first, first + count)) for t, first, count in plan["merges"] if count}
    rows = [row for own in merged.values() for row in own]
    assert len(set(rows)) == len(rows)
    assert max(rows, default=0) < len(plan["entries"])
    for token, run in enumerate(owners):
        expected = slots(queries.tables[run], oldest[token], positions[token] + 1)
        assert sorted(read[token]) == sorted(expected)
        assert sorted(parts[token]) == merged.get(token, [-1])


stretches = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([1, 4, 5, 9])), max_size=4)
paths = stretches.map(lambda found: [name for name, length in found for _ in range(length)])
sizes = st.tuples(st.sampled_from([1, 2, 9, 64]), st.sampled_from([1, 7, 66]))
windows = st.sampled_from([None, None, 40, 300])


@given(
    st.lists(st.tuples(paths, st.sampled_from([1, 1, 3, 70])), min_size=1, max_size=8),
    sizes,
    windows,
)
def test_tiles_cover_every_key_of_every_token_once(runs, size, window):
    queries = query_runs(*zip(*runs, strict=True))
    plan = plan_tiles(queries, replace(FULL, window=window), PAGE, *size, padded=False)
    check_cover(queries, plan, size[0], window)


@given(st.lists(paths, min_size=1, max_size=12), st.integers(1, 4), sizes, windows)
def test_a_padded_plan_has_one_form_whatever_is_shared(paths, copies, size, window):
    kind = replace(FULL, window=window)
    queries = query_runs(paths * copies, [1] * len(paths) * copies)
    plan = plan_tiles(queries, kind, PAGE, *size, padded=True)
    check_cover(queries, plan, size[0], window)
    bare = plan_tiles(
        query_runs([[]] * len(queries.count), queries.count), kind, PAGE, *size, padded=True
    )
    assert [array.shape for array in plan.values()] == [array.shape for array in bare.values()]


def test_a_padded_plan_has_room_for_threes_in_tiles_of_two():
    """Each three that share a question take two tiles, which is the most that a run can cost."""
    paths = [[run // 6] * 4 + [run // 3] * 4 for run in range(24)]
    queries = query_runs(paths, [1] * 24)
    check_cover(queries, plan_tiles(queries, FULL, PAGE, 2, 1, padded=True), 2, None)


def test_each_level_of_a_shared_prefix_is_read_once():
    document = ["text"] * 20
    queries = query_runs([document + [question] * 5 for question in "abababab"], [1] * 8)
    tiles = plan_tiles(queries, FULL, PAGE, 9, 1, padded=False)["tiles"]
    assert (tiles[:, 4] - tiles[:, 3]).sum() == (20 + 2 * 5) * PAGE + sum(range(1, 9))


def test_one_long_sequence_is_split_to_fill_the_gpu():
    tiles = plan_tiles(query_runs([["text"] * 56], [1]), FULL, PAGE, 9, 66, padded=False)["tiles"]
    assert len(tiles) == 15


def test_no_key_behind_the_window_is_read():
    queries = query_runs([["text"] * 56], [1])
    tiles = plan_tiles(queries, replace(FULL, window=200), PAGE, 9, 66, padded=False)["tiles"]
    assert (tiles[:, 4] - tiles[:, 3]).sum() == 200
