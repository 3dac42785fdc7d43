from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.documents.passages import Index, split
from rowmill.formats.documents.reading import Document

PAGES = (
    "The ferry leaves the pier at nine.",
    "The baker sells the loaves in the café.",
    "The museum opened in 1911.",
    "东京的桥很长。",
    "The orchard is near the river.",
    "Мост построили зимой.",
    "The tram is not the fastest.",
)


def pages_for(question):
    with closing(Index(split([Document("a", PAGES, numbered=True)], 100))) as index:
        return [passage.page for passage in index.search(question, 5)]


@given(st.lists(st.text("ab .\n", max_size=90), min_size=1, max_size=3), st.integers(5, 30))
def test_passages_lose_no_text_and_know_where_they_start(pages, size):
    passages = split([Document("a", tuple(pages), numbered=True)], size)
    for number, page in enumerate(pages, 1):
        own = [passage for passage in passages if passage.page == number]
        assert "".join("".join(p.text for p in own).split()) == "".join(page.split())
        for passage in own:
            assert len(passage.text) <= size
            assert passage.text.split("\n")[0] in page.split("\n")[passage.line - 1]


def test_a_passage_ends_with_a_sentence_if_it_can():
    document = Document("a", ("One is here. Two is\nhere. Three is here.",), numbered=False)
    assert [passage.text for passage in split([document], 22)] == [
        "One is here.",
        "Two is\nhere.",
        "Three is here.",
    ]


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("When do the ferries go?", [1]),
        ("Which CAFE?", [2]),
        ("the museum of 1911, or the orchard", [3, 5]),
        ("东京有什么？", [4]),
        ("Где мост?", [6]),
        ('ferry" OR text:* (-^ \ud83e \0 \u00bf', [1]),
        ("Summarise the whole", []),
        ("???", []),
    ],
    ids=ascii,
)
def test_a_search_finds_the_pages_that_share_its_rare_words(question, pages):
    assert pages_for(question) == pages
