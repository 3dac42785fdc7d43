import pytest

from rowmill.errors import RefusedError
from rowmill.tasks.questions.spec import parse_question


@pytest.mark.parametrize("criteria", [5, True, "today", ["yes"], {"yes": "a", "true": "b"}])
def test_a_yes_no_question_refuses_criteria_that_do_not_describe_true_and_false(criteria):
    with pytest.raises(RefusedError, match=r"questions\.urgent\.criteria: it may describe only"):
        parse_question("urgent", {"type": "yes_no", "instructions": "Now?", "criteria": criteria})
