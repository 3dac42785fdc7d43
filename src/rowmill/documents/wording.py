"""The prompts about documents, and the solved cases that measure a model's leaning.

docs/architecture.md has the measurements behind them.
"""

from rowmill.tasks.questions.wording import (
    BARE,
    EMBEDDED,
    LISTED,
    LISTED_AFTER,
    SHOTS,
    Form,
    Wording,
)
from rowmill.tasks.shots import PromptStyle
from rowmill.text.template import RowTemplate

NOT_FOUND = "Not in the document."
UNKNOWN = "unknown"

# The question comes last, so that all prompts share the document.
QUESTION = RowTemplate("Context: {context}\n\nQuestion: {question}")
QUOTED = RowTemplate('Context: {context}\n\nThe context says: "{quote}"\n\nQuestion: {question}')
CORRECTION = RowTemplate(
    "Context: {context}\n\nWrong claim: {question}\n\n"
    "Correct the claim, using the context. Reply with one sentence."
)
NOTE = (
    "Context: {}\n\nThis is one part of a document. Answer briefly, for this part.\n\nQuestion: {}"
)

# Asked whether a text has the answer, a small model says yes. Asked for the answer itself, after a
# few solved cases, it shows by the odds of UNKNOWN whether it sees one.
ANSWERING = Form(
    RowTemplate("Text: {text}\nQuestion: {question}\nAnswer:"),
    PromptStyle(
        raw=True,
        system="""\
Answer each question from its text. If the text does not give the answer, write unknown.

Text: The bridge opened in 1932.
Question: When did the bridge open?
Answer: 1932

Text: The hotel has a rooftop bar.
Question: How many rooms does the hotel have?
Answer: unknown

Text: Ms Okafor chairs the board.
Question: Who is in charge of the directors?
Answer: Ms Okafor

Text: The permit is renewed every spring by post.
Question: What does the permit cost?
Answer: unknown

Text: The statue was carved in 1880.
Question: Who carved the statue?
Answer: unknown

Text: Members may not lend their cards.
Question: Can I give my pass to a friend?
Answer: No""",
    ),
)

_TOLD = "Say whether each claim is true or false, going by its text."
_CLAIM = RowTemplate("Text: {text}\nClaim: {claim}\nAnswer:")
CHECKING = Form(
    _CLAIM,
    PromptStyle(
        raw=True,
        system=f"""\
{_TOLD} If the text does not say, write unknown.

Text: The bridge opened in 1932.
Claim: The bridge was opened in 1958.
Answer: false

Text: Ms Okafor chairs the board.
Claim: The board is led by Ms Okafor.
Answer: true

Text: The hotel has a rooftop bar.
Claim: The hotel has ninety rooms.
Answer: unknown

Text: Orders ship within two days.
Claim: Shipping takes at most two days.
Answer: true

Text: The permit is renewed by post.
Claim: The permit costs ten pounds.
Answer: unknown

Text: Members may not lend their cards.
Claim: Members can lend their cards.
Answer: false""",
    ),
)

# No text stands for a label, so it has no `examples`.
_ASKED = 'Text: "{text}"\n\nClaim: "{claim}"\n\nGoing by the text, is the claim true or false?'
VERDICT = Wording(
    ("true", "false"),
    (),
    {
        BARE: Form(RowTemplate(_ASKED), PromptStyle(), "The claim is "),
        LISTED: CHECKING,
        LISTED_AFTER: CHECKING,
        SHOTS: Form(_CLAIM, PromptStyle(raw=True, system=_TOLD)),
        EMBEDDED: Form(_CLAIM, PromptStyle()),
    },
    (LISTED, BARE),
)

# A text; a question that it answers, and one that it does not; a claim that it supports, one that
# it contradicts, and one on which it is silent.
_SOLVED = """
The plant makes 400 tyres a day.|What is the plant's daily output?|Where is the plant?|Each day 400 tyres are produced.|Each day 900 tyres are produced.|The plant has a canteen.
Dr Amin wrote the report in March.|Who is the report's author?|How long is the report?|The report is by Dr Amin.|The report is by Dr Novak.|The report was translated.
Refunds are given only with a receipt.|What do I need to get my money back?|When does the shop close?|A refund requires a receipt.|A refund needs no receipt.|The shop sells shoes.
The meeting was moved to Room 12.|Where is the meeting?|Who called the meeting?|The meeting is in Room 12.|The meeting is in the garden.|The meeting lasts an hour.
The van is leased and runs on diesel.|Which fuel does the vehicle use?|What is the driver's salary?|The van uses diesel.|The van uses petrol.|The driver is called Sam.
Either party may end this contract in writing.|Can the contract be ended?|Which law applies to the contract?|Both sides can cancel the contract.|Neither side can cancel the contract.|The contract was signed in Rome.
Tea is grown on the southern slopes.|Which crop is grown on the slopes?|How high is the mountain?|The slopes are planted with tea.|The slopes are planted with coffee.|The valley floods in spring.
The course begins on 3 May and is free.|When do the lessons start?|How many students are there?|The course starts in May.|The course starts in August.|The course is taught in French.
"""  # noqa: E501
_CASES = [line.split("|") for line in _SOLVED.strip().splitlines()]
ANSWERED, UNANSWERED, SUPPORTED, CONTRADICTED, UNADDRESSED = (
    tuple((case[0], case[kind]) for case in _CASES) for kind in range(1, 6)
)
