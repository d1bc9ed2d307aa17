"""A value as a spreadsheet shows it under a number format (ECMA-376, part 1, 18.8.31).

A decimal point is a point and thousands are set off by commas, as in the format itself.
"""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

TOKEN = re.compile(
    r'"[^"]*"?|[\\_*].|\[[^]]*]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|e+|g+|b+|a{3,}|.', re.IGNORECASE | re.DOTALL
)
CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d+\.?\d*)]")
COMPARISONS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne,
}  # fmt: skip
DATE_PART = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)]|am/pm|a/p", re.IGNORECASE)
SYSTEM_DATE = re.compile(r"\[\$-(f800|f400|x-sysdate|x-systime)\b", re.IGNORECASE)
ENGLISH = re.compile(r"\[\$-(0*[0-9a-f]?[048c]09|en(-\w+)?)]", re.IGNORECASE)
# A language other than English, Chinese, Japanese, Korean, Hebrew, Hindi or Thai may swap the point and the comma.
OTHER_MARKS = re.compile(
    r"\[\$[^]-]*-(?![0-9a-f]*(09|04|11|12|0d|39|1e)]|en|zh|ja|ko|he|hi|th)([0-9a-f]{3,}|[a-z]{2}-\w+)]", re.IGNORECASE
)
# Other calendars, eras and numerals.
LOCAL = re.compile(r"e+|g+|b+|a{3,}|\[(dbnum|natnum).*|\[\$[^-]*-(0*[1-9a-f][0-9a-f]{4,}|.*,.*)]", re.IGNORECASE)
GREGORIAN = re.compile(r"(?<=\[\$-)0?1?01(?=[0-9a-f]{4}])", re.IGNORECASE)
PADDING = {"0": "0", "?": " ", "#": ""}  # what each placeholder shows if it has no digit
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
FIRST_DAY = 61  # Before March, the count is wrong: it takes 1900 for a leap year.
DIGITS = 15  # that a spreadsheet keeps
ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)

Tokens = tuple[str, ...]


class Unclear(ValueError):
    """What the cell shows cannot be told. Its text follows "the cell A1"."""


BY_LOCALE = "has a format that shows differently in each reader's locale"


def shown_text(text: str, code: str) -> str:
    section = _sections(code)[-1]
    return "".join(text if token == "@" else _literal(token) for token in section) if _adds_text(section) else text


def shown_number(value: float, code: str, *, from_1904: bool = False) -> str:
    """Raises `Unclear`."""
    number = Decimal(f"{value:.{DIGITS}g}")
    if not number.is_finite():
        raise Unclear("holds no finite number")
    tokens, has_sign = _section_for(number, code)
    if SYSTEM_DATE.search(code) or any(map(LOCAL.fullmatch, tokens)):
        raise Unclear(BY_LOCALE)
    if any(map(DATE_PART.fullmatch, tokens)):
        return _date(number, tokens, from_1904, is_english=bool(ENGLISH.search(GREGORIAN.sub("", code)))).strip()
    if exponent := next((place for place, token in enumerate(tokens) if token.lower() in ("e+", "e-")), 0):
        text = _scientific(abs(number), tokens[:exponent], tokens[exponent], tokens[exponent + 1 :])
    elif abs(number) >= 10**DIGITS:
        raise Unclear(f"has a number of more than {DIGITS} digits, of which a spreadsheet loses the last")
    elif not PADDING.keys() & set(tokens):
        plain = f"{abs(number).normalize():f}"
        text = "".join(plain if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    elif re.search(r"[0#?]/[\d#?]", _outline(tokens)):
        text = _fraction(abs(number), tokens)
    else:
        text = _decimal(abs(number), tokens)
    if OTHER_MARKS.search(code) and re.search(r"\d[.,]\d", text):
        raise Unclear(BY_LOCALE)
    if not (text := text.strip()):
        raise Unclear("has a format that hides its value")
    return "-" * (has_sign and number < 0 and bool(re.search("[1-9]", text))) + text


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[Tokens]:
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(GREGORIAN.sub("", code) or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [*map(tuple, sections)]


def _adds_text(section: Tokens) -> bool:
    return "@" in section and any(_literal(token).strip() for token in section if token != "@")


def _section_for(number: Decimal, code: str) -> tuple[Tokens, bool]:
    """With whether a minus sign goes before it. A section for negative numbers alone has its own."""
    sections = [section for section in _sections(code)[:3] if "@" not in section] or [("General",)]
    conditions = [next(filter(None, map(CONDITION.fullmatch, section)), None) for section in sections]
    if not any(conditions):
        place = 1 if number < 0 and len(sections) > 1 else 2 if not number and len(sections) > 2 else 0
        return sections[place], place == 0
    if number >= 0:  # Programs disagree on the sign under a condition.
        for place, (section, condition) in enumerate(zip(sections, conditions, strict=True)):
            if COMPARISONS[condition[1]](number, Decimal(condition[2])) if condition else place == len(sections) - 1:
                return section, False
    raise Unclear("has a format whose conditions leave its look open")


def _literal(token: str) -> str:
    if token[0] == "[":  # a currency, or else a colour, a condition or a language
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token.strip('"'), "\\": token[1:], "_": " ", "*": ""}.get(token[0], token)


def _outline(tokens: Tokens) -> str:
    """One character for each token, so that a pattern's places are the tokens'."""
    return "".join(token if len(token) == 1 else "'" for token in tokens)


def _rounded(number: Decimal, decimals: int) -> Decimal:
    return ROUNDING.quantize(number, Decimal(1).scaleb(-decimals))


def _decimal(number: Decimal, tokens: Tokens) -> str:
    outline = _outline(tokens)
    # A comma between placeholders sets off thousands, and one after them divides by a thousand.
    commas = [*re.finditer(r"(?<=[0#?.]),+(?=([0#?])?)", outline)]
    number = number.scaleb(2 * outline.count("%") - 3 * sum(len(each[0]) for each in commas if not each[1]))
    tokens = tuple(token for place, token in enumerate(tokens) if not any(c.start() <= place < c.end() for c in commas))
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    whole, _, decimals = f"{_rounded(number, sum(token in PADDING for token in after)):f}".partition(".")
    digits = iter(decimals.rstrip("0"))
    rest = "".join(next(digits, PADDING[token]) if token in PADDING else _literal(token) for token in after)
    return _whole(whole.lstrip("0"), before, any(each[1] for each in commas)) + "." * ("." in tokens) + rest


def _whole(digits: str, tokens: Tokens, has_groups: bool = False) -> str:
    """Placeholders are filled from the right, and the first takes all digits that remain."""
    places = [place for place, token in enumerate(tokens) if token in PADDING]
    if not places:
        return "".join(map(_literal, tokens)) + digits
    pieces, left, count = [*map(_literal, tokens)], [*digits], 0
    for place in reversed(places):
        taken = (left[::-1] if place == places[0] else left[-1:]) or [*PADDING[tokens[place]]]
        del left[-1:]
        pieces[place] = ""
        for digit in taken:
            gap = "," * (has_groups and digit != " " and count > 0 and count % 3 == 0)
            pieces[place], count = digit + gap + pieces[place], count + 1
    return "".join(pieces)


def _scientific(number: Decimal, mantissa: Tokens, mark: str, exponent: Tokens) -> str:
    whole, _, decimals = _outline(mantissa).partition(".")
    step, places = max(1, sum(map(whole.count, PADDING))), sum(map(decimals.count, PADDING))
    power = number.adjusted() // step * step if number else 0
    if _rounded(number.scaleb(-power), places) >= 10**step:
        power += step
    sign = "-" if power < 0 else mark[1].strip("-")
    return _decimal(number.scaleb(-power), mantissa) + mark[0] + sign + _whole(str(abs(power)), exponent)


def _fraction(number: Decimal, tokens: Tokens) -> str:
    found = re.search(r"(?:([0#?,]+)[ ']+)?[0#?]+/([1-9]\d*|[0#?]+)", _outline(tokens))
    assert found
    whole = int(number) if found[1] else 0
    if found[2][0] in PADDING:
        top, bottom = Fraction(number - whole).limit_denominator(10 ** len(found[2]) - 1).as_integer_ratio()
    else:
        top, bottom = int(_rounded((number - whole) * int(found[2]), 0)), int(found[2])
    if found[1] and top in (0, bottom):
        middle = _decimal(Decimal(whole + top // bottom), tuple(found[1])) or "0"
    else:
        middle = f"{_decimal(Decimal(whole), tuple(found[1])) if found[1] else ''} {top}/{bottom}".strip()
    return "".join((*map(_literal, tokens[: found.start()]), middle, *map(_literal, tokens[found.end() :])))


def _date(days: Decimal, tokens: Tokens, from_1904: bool, *, is_english: bool) -> str:
    fraction = re.search(r"\.(0+)", _outline(tokens))
    exact = _rounded(days * 86400, len(fraction[1]) if fraction else 0)
    seconds = int(exact)
    codes = {place: token.lower() for place, token in enumerate(tokens) if DATE_PART.fullmatch(token)}
    is_twelve_hours = not {"am/pm", "a/p"}.isdisjoint(codes.values())
    start = datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 30)
    first_day = FIRST_DAY if not from_1904 and any(code[0] in "yd" for code in codes.values()) else 0
    if days < first_day or seconds > (datetime.datetime.max - start).total_seconds() - 1:
        raise Unclear("has a number that is no date, under a format for dates")
    moment = start + datetime.timedelta(seconds=seconds)

    pieces, kinds = [*map(_literal, tokens)], [code.strip("[")[0] for code in codes.values()]
    for (place, code), before, after in zip(codes.items(), ["", *kinds], [*kinds[1:], ""], strict=False):
        if code in ("am/pm", "a/p"):
            pieces[place] = (tokens[place] if code == "a/p" else "AM/PM").split("/")[moment.hour >= 12]
        elif code[0] == "[":
            pieces[place] = f"{seconds // {'h': 3600, 'm': 60, 's': 1}[code[1]]:0{len(code) - 2}}"
        elif code[0] == "y":
            pieces[place] = str(moment.year)[-4 if len(code) > 2 else -2 :]
        elif code[0] in "md" and len(code) > 2:
            if not is_english:
                raise Unclear(BY_LOCALE)
            name = MONTHS[moment.month - 1] if code[0] == "m" else DAYS[moment.weekday()]
            pieces[place] = name[: 3 if code in ("mmm", "ddd") else 1 if code == "mmmmm" else None]
        else:
            numbers = {
                "m": moment.minute if before == "h" or after == "s" else moment.month,
                "h": (moment.hour - 1) % 12 + 1 if is_twelve_hours else moment.hour,
                "d": moment.day,
                "s": moment.second,
            }
            pieces[place] = f"{numbers[code[0]]:0{min(2, len(code))}}"
    if fraction:
        pieces[fraction.start(1) : fraction.end(1)] = f"{exact:f}".partition(".")[2]
    return "".join(pieces)
