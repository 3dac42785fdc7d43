import pytest

from rowmill.documents.meaning import open_meanings
from rowmill.documents.search import search
from rowmill.formats.documents.reading import Document
from rowmill.options import Options

PAGES = (
    "The ferry leaves the pier at nine.",
    "The baker sells the loaves in the café.",
    "The museum opened in 1911.",
    "东京的桥很长。",
    "The orchard is near the river.",
    "Мост построили зимой.",
    "The tram is not the fastest.",
    "Order XK-7731 was lost.",
    "Order XK-7713 was lost.",
    "The tram is not the fastest.",
)


def pages_for(question, meanings=None):
    [found] = search([Document("a", PAGES, numbered=True)], [question], meanings, 100)
    return [match.sentence.page for match in found.candidates]


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("When do the ferries go?", [1]),
        ("Which CAFE?", [2]),
        ("the museum of 1911, or the orchard", [3, 5]),
        ("东京有什么？", [4]),
        ("Где мост?", [6]),
        ("Which tram?", [7]),
        ('ferry" OR text:* (-^ \ud83e \0 \u00bf', [1]),
        ("???", [1, 2, 3, 4, 5, 6, 7, 8]),
    ],
    ids=ascii,
)
def test_words_find_the_sentences_that_share_them(question, pages):
    assert pages_for(question) == pages


@pytest.mark.real_model
def test_meaning_finds_synonyms_and_words_still_tell_codes_apart():
    with open_meanings(Options(threads=1)) as meanings:
        assert pages_for("Where can I buy bread?", meanings)[0] == 2
        assert pages_for("Where do the fruit trees grow?", meanings)[0] == 5
        assert [pages_for(f"XK-{code}?", meanings)[0] for code in (7731, 7713)] == [8, 9]
