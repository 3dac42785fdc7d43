"""The prompts that rowmill writes. docs/architecture.md has the measurements behind them."""

from dataclasses import dataclass, replace

from rowmill.tasks.questions.extraction import shown_fields
from rowmill.tasks.questions.spec import Question, as_text
from rowmill.tasks.shots import Item, PromptStyle
from rowmill.text.template import RowTemplate

# A scored question can be put in several forms, whose scores are then blended.
BARE = "bare"  # with no list of options; or the user's own prompt
LISTED = "listed"  # with the options in the system message, where all rows share them
LISTED_AFTER = "listed after"  # with them after the state, so that all questions share that
SHOTS = "shots"  # after solved examples
EMBEDDED = "embedded"  # the state alone, for an embedding model
TURNS = "turns"  # the one form for an endpoint: a plain chat, with any examples as its turns

# A small model that has just read the options copies the first, whatever the state says. So they
# go before a state, unless that is so long that computing it for each question would cost more.
LONG_STATE = 400  # characters
OPENING = 'The answer is "'  # or the model would begin a sentence, and give the labels nothing
_SHORT_LEVEL = 40  # characters; a score with longer levels is answered by their numbers


@dataclass(frozen=True)
class Form:
    template: RowTemplate
    style: PromptStyle
    opening: str = ""  # of the assistant's turn

    def filled(self, text: str) -> Item:
        """An item whose every field is `text`."""
        return (text,) * len(self.template.fields)


@dataclass(frozen=True)
class Wording:
    labels: tuple[str, ...]  # as the model is to write them
    examples: tuple[str, ...]  # for each label, a text that stands for it
    forms: dict[str, Form]
    usual: tuple[str, ...]  # the forms that are used without examples

    def label_examples(self, form: str) -> list[tuple[Item, int]]:
        """Each label's own text is one more example of it, and for some the only one."""
        return [(self.forms[form].filled(text), label) for label, text in enumerate(self.examples)]


def about(state: RowTemplate, question: str) -> RowTemplate:
    """The state comes first, so that all the questions of a row compute it once."""
    return state.between('Text: "', f'"\n\n{question}')


def written_prompt(state: RowTemplate, question: Question) -> RowTemplate:
    """For a `text` or `extract` question."""
    form = shown_fields(question) if question.type == "extract" else ""
    return about(state, f"{question.instructions}\n{form}".strip())


def spoken_labels(question: Question) -> tuple[str, ...]:
    if question.type == "noul":
        return ("yes", "no")
    levels = question.descriptions if question.type == "score" else ()
    if levels and all(isinstance(level, str) and len(level) <= _SHORT_LEVEL for level in levels):
        return levels
    return question.options


def own_wording(state: RowTemplate, question: Question, style: PromptStyle) -> Wording:
    labels, asked = spoken_labels(question), question.instructions or "Which answer fits it?"
    texts = [as_text(text).strip() for text in question.descriptions]
    described = {label: text for label, text in zip(labels, texts, strict=True) if text != label}
    if any(described.values()):
        lines = (f"\n- {label}: {described.get(label, '')}".removesuffix(": ") for label in labels)
        options = listed = "".join(lines)
    else:
        options, listed = f" {', '.join(labels)}", f" {', '.join(labels)}."

    def with_system(text: str) -> PromptStyle:
        return replace(style, system=f"{style.system}\n\n{text}" if style.system else text)

    system = f"You answer a question about a text. Possible answers:{listed}"
    forms = {
        BARE: Form(about(state, asked), style, OPENING),
        LISTED: Form(about(state, asked), with_system(system), OPENING),
        LISTED_AFTER: Form(about(state, f"Options:{options}\n\n{asked}"), style, OPENING),
        SHOTS: Form(
            state.between("Text: ", "\nAnswer:"),
            replace(with_system(f"{asked}\nOptions:{options}"), raw=True),
        ),
        EMBEDDED: Form(state, style),
    }
    # A code such as B or P1 means nothing without its description.
    coded = any(described.values()) and any(map(_is_code, labels)) and question.type != "noul"
    named = not coded and question.type == "choice"
    examples = tuple(
        f"{label}: {text}" if named and text else text or label
        for label, text in zip(labels, texts, strict=True)
    )
    if style.remote:
        told = with_system(f"{system}\nReply with one of them alone.")
        return Wording(labels, examples, {TURNS: Form(about(state, asked), told)}, (TURNS,))
    usual = (LISTED,) if coded else (LISTED, BARE)
    return Wording(labels, examples, forms, usual)


def _is_code(label: str) -> bool:
    return (len(label) < 3 and label.isascii()) or any(map(str.isdigit, label))


def users_wording(template: RowTemplate, labels: tuple[str, ...], style: PromptStyle) -> Wording:
    """The user's prompt stays exactly as typed."""
    if style.remote:
        return Wording(labels, labels, {TURNS: Form(template, style)}, (TURNS,))
    forms = dict.fromkeys((BARE, SHOTS, EMBEDDED), Form(template, style))
    return Wording(labels, labels, forms, (BARE,))
