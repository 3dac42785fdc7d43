import pytest

from rowmill.documents.parts import is_general, needs_all


@pytest.mark.parametrize(
    ("question", "general", "covers_all"),
    [
        ("Summarize this in a line", True, True),
        ("What is the report about?", True, True),
        ("What are the key points?", True, True),
        ("Fasse den Vertrag zusammen", True, True),
        ("List all the fees.", False, True),
        ("What does it say about fees?", False, False),
        ("Was summary judgment granted?", False, False),
        ("When does work resume?", False, False),
    ],
)
def test_a_question_about_the_whole_is_known_by_its_words(question, general, covers_all):
    assert (is_general(question), needs_all(question)) == (general, covers_all)
