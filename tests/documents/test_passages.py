import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.documents.passages import SENTENCE_CHARACTERS, split
from rowmill.formats.documents.reading import Document

PIECES = st.sampled_from(["a", "It ", " ", ". ", "\n", " | ", "1", "。", "\x1c", "long " * 50])


def sentences_of(text):
    return split([Document("a", (text,), numbered=False)], 600)[1]


@given(st.lists(st.lists(PIECES, max_size=25).map("".join), min_size=1, max_size=3))
def test_passages_lose_no_text_and_sentences_are_the_pages_own_words(pages):
    passages, sentences = split([Document("a", tuple(pages), numbered=True)], 30)
    for number, page in enumerate(pages, 1):
        own = [passage for passage in passages if passage.page == number]
        assert "".join("".join(p.text for p in own).split()) == "".join(page.split())
    for each in (*passages, *sentences):
        page = pages[each.page - 1]
        assert each.text in page
        assert each.text.split("\n")[0] in page.split("\n")[each.line - 1]
    assert all(len(passage.text) <= SENTENCE_CHARACTERS for passage in passages)


def test_a_passage_is_whole_sentences():
    document = Document("a", ("One is here. Two is\nhere. Three. Four.",), numbered=False)
    texts = [passage.text for passage in split([document], 15)[0]]
    assert texts == ["One is here.", "Two is\nhere.", "Three. Four."]


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        (
            "Dr. Amin pays 4.50 a day, e.g. in cash. Ask.",
            ["Dr. Amin pays 4.50 a day, e.g. in cash.", "Ask."],
        ),
        ("Rent is due. It is 900.", ["Rent is due.", "Rent is due. It is 900."]),
        ("4. Deposit\n\nTwo months.", ["4. Deposit", "4. Deposit\nTwo months."]),
        (
            "Town Staff\nAshby 12\nBrook 47",
            ["Town Staff", "Town Staff\nAshby 12", "Town Staff\nBrook 47"],
        ),
        (
            "You may, if you\nwish to do so\ngo home at six",
            ["You may, if you wish to do so go home at six"],
        ),
        ("The deposit is\n900 euros.", ["The deposit is 900 euros."]),
        (
            "The tenant pays nine hundred euros each\nday. Pets stay out.",
            ["The tenant pays nine hundred euros each day.", "Pets stay out."],
        ),
        ("Gebühr\nZwölf Euro.", ["Gebühr", "Gebühr\nZwölf Euro."]),
        (
            "Bring:\n(a) a key;\n(b) a pen.",
            ["Bring:", "Bring:\n(a) a key;", "(a) a key;\n(b) a pen."],
        ),
        ("Name: Mira\nTown: Ashby", ["Name: Mira", "Name: Mira\nTown: Ashby"]),
        ("桥很长。路很短。", ["桥很长。", "路很短。"]),
    ],
    ids=ascii,
)
def test_a_sentence_is_read_with_what_it_needs_from_above(text, evidence):
    assert [sentence.evidence for sentence in sentences_of(text)] == evidence
