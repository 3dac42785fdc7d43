"""A number or a date as its cell's format shows it, in English."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from operator import eq, ge, gt, le, lt, ne

_TOKEN = re.compile(r'(?is)"[^"]*"|[\\_*].|\[[^]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[0-9]+(?:\.[0-9]+)?)\]")
_COMPARE = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "<>": ne}
_UNIT = re.compile(r"\[?([ymdhs])\1*\]?")
_FRACTION = re.compile(r"([#0?] +)?\?+/(\?+|[1-9][0-9]*)")
_DIGITS = ("0", "#", "?")
_NAMES = {"ddd": "%a", "dddd": "%A", "mmm": "%b", "mmmm": "%B", "mmmmm": "%b", "yy": "%y"}
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def shown_number(value: float, code: str) -> str:
    """`code` has up to four sections: for above zero, below zero, zero and text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    usual = ("[>0]" if len(sections) > 2 else "[>=0]", "[<0]", "")
    for tokens, otherwise in zip(sections, usual, strict=False):
        test = next(filter(None, map(_CONDITION.match, [*tokens, otherwise])), None)
        if not test or _COMPARE[test[1]](value, float(test[2])):
            break
    own_sign = len(sections) > 1 and test is not None and test.groups() == ("<", "0")
    with localcontext(prec=1000, rounding=ROUND_HALF_UP):
        text = _number(abs(Decimal(f"{value:.15g}")), tokens)  # Excel keeps 15 digits
    return "-" * (value < 0 and not own_sign and bool(re.search("[1-9]", text))) + text


def _number(number: Decimal, tokens: list[str]) -> str:
    number *= 100 ** tokens.count("%")
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        plain = f"{number.normalize():{'f' if -10 < number.adjusted() < 15 else 'E'}}"
        return _joined([plain if t.lower() in ("general", "@") else _literal(t) for t in tokens])
    first, last = places[0], places[-1] + 1
    first -= tokens[first - 1 : first] == ["."]
    if fraction := _FRACTION.search(code := "".join(tokens).replace("\\", "")):
        text = _fraction(Fraction(number), bool(fraction[1]), fraction[2])
        return _joined([text, *map(_literal, _TOKEN.findall(code[fraction.end() :]))])
    while tokens[last : last + 1] == [","]:
        number, tokens = number / 1000, tokens[:last] + tokens[last + 1 :]
    body, power = tokens[first:last], ""
    mark = next((index for index, token in enumerate(body) if token.upper() in ("E+", "E-")), None)
    body, exponent = body[:mark], body[mark:] if mark else []
    point = body.index(".") if "." in body else len(body)
    whole = [token for token in body[:point] if token != ","]
    decimals = [token for token in body[point:] if token in _DIGITS]
    if exponent:
        shift = Decimal(f"{number:.{len(decimals)}e}").adjusted() if number else 0
        shift -= shift % max(len(whole), 1)
        number, power = number.scaleb(-shift), f"E{shift:+0{len(exponent)}}"
    digits, _, rest = f"{number:.{len(decimals)}f}".partition(".")
    digits = digits.lstrip("0").zfill(whole.count("0"))
    rest = rest.rstrip("0").ljust(decimals.count("0"), "0")
    if "," in body:
        digits = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", digits)
    filled = ""
    for token in reversed(whole[1:]):  # as in 000-0000. The first place takes all that is left.
        filled = (digits[-1:] if token in _DIGITS else _literal(token)) + filled
        digits = digits[:-1] if token in _DIGITS else digits
    text = digits + filled + "." * bool(rest) + rest + power
    return _joined([*map(_literal, tokens[:first]), text, *map(_literal, tokens[last:])])


def _fraction(number: Fraction, mixed: bool, below: str) -> str:
    nearest = number.limit_denominator(10 ** len(below) - 1)
    parts = int(below) if below.isdigit() else nearest.denominator
    whole, above = divmod(round(number * parts), parts) if mixed else (0, round(number * parts))
    return _joined([f"{whole} " * bool(whole or not above), f"{above}/{parts}" * bool(above)])


def shown_moment(moment: datetime.datetime, days: float, code: str) -> str:
    """`days` is the stored number, which [h] counts in hours."""
    tokens = _TOKEN.findall(code.partition(";")[0])
    parts = [token.lower() for token in tokens]
    if "0" not in parts:
        moment += datetime.timedelta(seconds=0.5)  # so that it is rounded to the second
    twelve = "am/pm" in parts or "a/p" in parts
    units = [(at, found[1]) for at, part in enumerate(parts) if (found := _UNIT.fullmatch(part))]
    values = {"y": moment.year, "m": moment.month, "d": moment.day, "s": moment.second}
    values["h"] = (moment.hour + 11) % 12 + 1 if twelve else moment.hour
    texts, micro = list(map(_literal, tokens)), iter(f"{moment.microsecond:06}")
    for order, (at, unit) in enumerate(units):
        part, near = parts[at], "".join(unit for _, unit in units[max(order - 1, 0) : order + 2])
        if part.startswith("["):
            texts[at] = f"{round(days * 86_400) // _SECONDS[unit]:0{len(part) - 2}}"
        elif part in _NAMES:
            texts[at] = moment.strftime(_NAMES[part])
        else:
            is_minute = unit == "m" and ("hm" in near or "ms" in near)
            texts[at] = f"{moment.minute if is_minute else values[unit]:0{min(len(part), 2)}}"
    for at, part in enumerate(parts):
        if part in ("am/pm", "a/p"):
            texts[at] = part.upper().split("/")[moment.hour >= 12]
        elif part == "0":
            texts[at] = next(micro, "0")
    return _joined(texts)


def _literal(token: str) -> str:
    """_x and *x only align a cell. In brackets, all but a currency is a colour or a condition."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return "" if token[0] in "_*" else token[1:] if token[0] == "\\" else token.strip('"')


def _joined(texts: list[str]) -> str:
    return "".join(texts).strip()
