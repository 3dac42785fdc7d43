from rowmill.engine.request import Result, Sample
from rowmill.tasks.answers import Answers


def result(*texts):
    samples = (Sample(text, (1,), -float(at), "stop") for at, text in enumerate(texts))
    return Result(0, 5, samples=tuple(samples))


def test_only_a_bare_label_is_accepted():
    answers = Answers(labels=("positive", "negative"))
    assert answers.of(result(" Positive."))["predicted_label"] == "positive"
    fields = answers.of(result("not positive"))
    assert (fields["predicted_label"], fields["error"]) == (None, None)


def test_a_pick_prefers_a_sample_that_can_be_used():
    voted = Answers(labels=("yes", "no"), n=3, pick="vote").of(result("hm", "hm", "no"))
    assert voted["predicted_label"] == "no"
    parsed = Answers(schema="{}", n=2, pick="logprob").of(result('{"a"', '{"a": 1}'))
    assert parsed["parsed"] == {"a": 1}


def test_an_error_row_has_the_same_fields_as_the_others():
    answers = Answers(schema="{}", n=2, truncates=True)
    assert list(answers.of(Result(0, 5, error="no"))) == list(answers.of(result("1", "2")))
