r"""The `answer` reward: 1 if a reply's final answer is the expected one, and otherwise 0.

- Only the text after `</think>` counts, and nothing after a `<think>` that is never closed.
- A reply has one answer: what follows its last `\boxed`, `####`, `<answer>` or "the answer is". With none of these, it
  is the last number or formula, or for words a bare opening ("Yes, since...") or the conclusion ("It is tin").
  The expected answer may be marked in the same ways, so a whole GSM8K or MATH solution will do.
- Alternatives ("3 or 4", boxes side by side), denials ("not tin") and sums left undone ("9 + 9") score 0.
- Numbers are compared by value, with signs, separators and fractions. 50% answers 50 or 0.5, and "4 million" answers 4
  or 4000000. A unit may be left out, but not changed. A rounded decimal needs six places and six significant digits.
- Words and choice letters are compared as text, without case, emphasis, quotes or a leading article.
- A number may be answered with powers, roots, fractions, factorials and binomials, but with no other function.
- If a formula, interval, tuple, set or matrix is expected, math-verify compares. What takes it over 3 s or 512 MiB
  scores 0.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from ...data import Example
from ...protocol.wire import show
from . import constants
from .algebra import equivalent, has_algebra, require_algebra

# At most this many characters of an answer or of a reply's end are read, which bounds the time spent on regexes.
_LONGEST = 1000

_SPELLING = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "“": '"', "”": '"', "。": "."}
    | {"\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "≈": r"\approx "}
    | {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "\N{UNION}": r"\cup ", "²": "^2", "³": "^3"}
    | {"½": " 1/2", "⅓": " 1/3", "⅔": " 2/3", "¼": " 1/4", "¾": " 3/4"}
)
# Each rewrite drops decoration, or turns a notation into the one that the patterns below read.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]*>>|\\(?:left|right|displaystyle|boxed|fbox|[Bb]igg?[lr]?)(?![a-z])|\\!\s*|`", ""),
        (r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mathit|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\{,\}", ","),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|[^\S\n]", " "),
        (r"\\([$%])", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac *(?:(\d)|\{ *(-?[\d.,]+) *\}) *(?:(\d)|\{ *([\d.,]+) *\})", r"\\frac{\1\2}{\3\4}"),
        (r"\^ *(?:\\circ|\{ *\\circ *\})|\\degree", "°"),
        (r"√ *(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
        (r"(?<=[\w)])\*\*(?=\d)", "^"),
        (r"(?i)\bnegative (?=\$?\d)", "-"),
        (r"(?<=\d):00\b(?!:)", ""),
        (r" +", " "),
    ]
]

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[][(),; ]|\\q?quad|\\text|[{}]|\b(?:and|or|maybe|perhaps)\b|\w ?=)*")
_MARK = re.compile(
    r"<answer>\s*(?=(?P<tag>[^<]*(?:<(?!/?answer>)[^<]*)*)</answer>)"
    r"|\\boxed +(?P<unbraced>[^\s${]+)"
    # #### also starts a Markdown heading. Skip those: words or a numbered step, with more text below.
    r"|####(?!#)(?![ *]*(?:\d+[.):][ *]+)?[a-z]{2}.{0,200}\n\s*\S)\s*(?P<hashes>.{1,1000})"
    r"|(?P<stated>\banswer\b(?: to [\w ]{1,30}?)?\** (?:is|would be)\b|final answer\b(?=\**[:\n])|\banswer(?=\**:))"
    r"(?:[\s:]|\*\*(?=[\s:])|about |approximately |exactly )*",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St)\.)(?<=[.!?])\**\s+|\n\s*")
# An answer ends where the reason for it begins.
_REASON = re.compile(r"(?i),? (?:because|since|which|as it|I hope)\b|, (?:as|not)\b| - (?=[a-z]{2})| ?—")
_RETRACTION = re.compile(r"(?i)\b(?:actually|mistake|correction|(?:that|this)(?: is|'s| was) (?:wrong|incorrect))\b")
_DOUBT = re.compile(r"(?i)\b(?:not|never|neither|nor|or|maybe|perhaps|except|cannot)\b|n't\b")
_MATHS = re.compile(r"(?s)\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$([^$\n]+)\$(?!\d)")
_BOLD = re.compile(r"\*\*([^*\n]+)(?<!:)\*\*(?!:)")
_FUNCTION = r"(?:sqrt|pi|sin|cos|tan|cot|csc|log|ln|exp|inf|infinity)\b"
_PROSE = re.compile(rf"(?<![\\{{\w])(?!{_FUNCTION}|and\b)(?:[A-Za-z']{{3,}}|[Ii][sfnt]|[Ss]o|be|to|of|at|we)\b")
_LETTER = re.compile(r"\(?([A-Ja-j])\)?")
# A and I are also words, so before another word they are not choices.
_CHOICE = re.compile(r"(?<![\w'°])(?:[B-HJ]|[AI](?! (?!(?:or|and|is)\b)[a-z])|(?<=\()[a-j](?=\)))(?![\w'])")

_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)}-])[-+](?: ?(?=\\frac))?)?(?P<currency>[$€£¥₹] ?)?(?P<late_sign>(?<=[$€£¥₹])-)?"
    r"(?:(?P<whole>\d+)(?: and | | ?(?=\\frac)))?"
    rf"(?:\\frac\{{(?P<top>-?{_DIGITS})\}}\{{(?P<bottom>{_DIGITS})\}}|(?P<over>{_DIGITS}) ?/ ?(?P<under>{_DIGITS})"
    rf"|(?(whole)(?!)|(?P<digits>{_DIGITS})(?:\.?\\overline\{{(?P<repeating>\d+)\}})?))"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*]) ?10\^[{(]?)(?P<power>[-+]?\d{1,3})(?!\d)[})]?)?"
    r"(?: ?(?P<scale>%|(?:percent|thousand|million|billion|trillion)\b))?"
)
_POWERS = {"%": -2, "percent": -2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
_SPELLED = {word: str(value) for value, word in enumerate(_SMALL.split())}
# Only these units can contradict each other, since any other word might be the name of what is counted.
_UNIT_NAMES = (
    "$ dollar usd, € euro, cent, mm millimeter millimetre, cm centimeter centimetre, m meter metre, inch inche in, "
    "km kilometer kilometre, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound £, oz ounce, "
    "ml milliliter millilitre, l liter litre, s sec second, min minute, h hr hour, day, week, month, yr year, "
    "° deg degree, rad radian, am a.m, pm p.m"
)
_UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split(", ") for name in names.split()}
# A unit is any words after a number, except those that would change its value.
_UNIT = re.compile(
    rf" ?(?!{_FUNCTION}|factorial|squared|and a\b)"
    rf"(?:°[CF]?|[$€£/]|(?<= )(?:[A-Z]|(?:a|an|of|to|sq|cu)(?= ))|(?<= )[^\W\d]{{3}}"
    rf"|(?:{'|'.join(map(re.escape, _UNITS))}|st|nd|rd|th|mph|mL|L)s?\b)"
    r"(?:(?! or\b)(?:[^\W\d]|[ ./'°-])|\^\{?-?\d\}?)*"
)
_OPERATOR = r"(?:[-+*/^:]|x(?= ?\d| ?$)|\\times|\\cdot|\\div)"
# Next to one of these, a number is only part of a formula or of a bound.
_PART_BEFORE = re.compile(
    rf"(?:[\d)}}] ?(?!:){_OPERATOR} ?|\b[a-z] ?[+^*/] ?|[\^_][{{(]?|\\(?:sqrt|frac)\{{|\}}\{{|sqrt\("
    r"|(?<![-=\w])[<>] ?|\\(?:[lg]eq?|neq?|pm|log|ln|sin|cos|tan)[ (]*|!= ?|(?:^|[^\w ]|\b(?:is|of|at) )\d+:)$"
)
_PART_AFTER = re.compile(r"[xyzni]\b|\^|_\d| ?(?:\\?(?:pi|sqrt)\b|[+*] ?[a-z]\b)| or (?:more|less|fewer)\b| and a half")
_NAME_BEFORE = re.compile(r"(?:[A-Z]|\b(?:[ck]?m|ft|in|s|units) ?\^\{?)$")
# After this, a number is one guess of several: "3 or 4", "between 3 and 4", "2, 3, 4", or a line of numbers.
_LISTED = re.compile(
    r"(?i)(?:\d[^\d\n.]{0,20}\bor(?: maybe| perhaps| possibly)?|between \S+ and|\d,? ?(?:maybe|perhaps)"
    r"|\d[,; ]+[-$]?[\d.]+[,; ]+(?:and)?|(?:\A|\n)(?!\d+\. )[-$]*\d[\d.]*(?:[,;\n ]| and )[,; \n]*)[ *$]*$"
)


@dataclass(frozen=True)
class _Quantity:
    value: Fraction
    # A hundredth for 50%, and a million for 4 million. The value includes it.
    scale: Fraction
    unit: str | None
    # The number of decimal places, if there are enough for the value to count as a rounded number.
    places: int | None


def grade(reply: str, expected: str) -> float:
    """1.0 or 0.0. Any number of threads may call it at once."""
    reply, expected = _after_thinking(reply), _after_thinking(expected)
    if not (reply and expected):
        return 0.0
    if reply.rstrip(".").casefold() == expected.rstrip(".").casefold():
        return 1.0
    key = _key(expected)
    if letter := _LETTER.fullmatch(key):
        return float(set(map(str.upper, _choice(reply))) == {letter[1].upper()})
    if _is_words(key):
        return float(_says(reply, key))
    numeric = _quantity(key) is not None
    said = _marked(reply, numeric)
    if said is None:
        said = _last_number(_ending(reply)) if numeric else _last_formula(_ending(reply))
    elif numeric and _is_words(_bare(said)):
        said = _first_number(said) or _last_number(said)
    return float(_equal(_bare(said), key))


def require_gradable(examples: Iterable[Example]) -> None:
    """Without the math extra, refuse data that expects a formula now, and not at the first reply that needs it."""
    for example in () if has_algebra() else examples:
        for expected in filter(is_formula, example.answers):
            require_algebra(f"{example.record.where}: the answer {show(expected)} is a formula, and grading it")


def is_formula(expected: str) -> bool:
    """Whether grading a reply against this answer can need math-verify."""
    key = _key(_after_thinking(expected))
    return not (_LETTER.fullmatch(key) or _is_words(key) or _wanted_number(key))


def _key(expected: str) -> str:
    return _bare(_marked(expected, numeric=False) or _tidy(expected))


def _wanted_number(key: str) -> _Quantity | None:
    """In the key, a letter that touches a number is a variable and not a unit."""
    return None if re.fullmatch(r".*[\d}][a-z]", key) else _quantity(key)


def _after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def _tidy(text: str) -> str:
    """Normalise the notations that Unicode and LaTeX can write in several ways."""
    text = text.translate(_SPELLING)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _ending(reply: str) -> str:
    return _tidy(reply[-_LONGEST:])


def _unwrapped(text: str) -> str:
    return _MATHS.sub(lambda span: span[span.lastindex or 0], text.replace("**", ""))


def _bare(text: str) -> str:
    """Strip emphasis, quotes, a final full stop and math delimiters."""
    text = " ".join(_unwrapped(text[:_LONGEST]).split()).lstrip(" *_\"',:").rstrip(" *_\"',:.")
    return re.sub(r"^- ", "-", text[1:-1].strip() if re.fullmatch(r"\{[^{},]*\}", text) else text)


def _boxes(text: str) -> tuple[int, str] | None:
    """Where the last box ends, and what it holds. Boxes side by side are one list."""
    boxes, opened = list[tuple[int, int, str]](), list[re.Match[str]]()
    for brace in _BOX_OR_BRACE.finditer(text):
        if brace[0] == "}" and opened and (start := opened.pop())[0] != "{":
            boxes.append((start.start(), brace.end(), text[start.end() : min(brace.start(), start.end() + _LONGEST)]))
        elif brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
    if not boxes:
        return None
    run = [boxes.pop()]
    while boxes and boxes[-1][1] <= run[-1][0] and _BETWEEN_BOXES.fullmatch(text, boxes[-1][1], run[-1][0]):
        run.append(boxes.pop())
    return run[0][1], ", ".join(dict.fromkeys(_tidy(content) for _, _, content in reversed(run)))


def _marked(text: str, numeric: bool) -> str | None:
    """The last answer that the text marks as one."""
    end, boxed = _boxes(text) or (0, None)
    for mark in reversed(list(_MARK.finditer(text, end))[-10:]):
        if not mark["stated"]:
            return _tidy(mark[mark.lastgroup or 0][:_LONGEST])
        rest = _tidy(text[mark.end() : mark.end() + _LONGEST])
        span = _MATHS.match(rest)
        sentence = span[0] if span and "\n" in span[0] else _SENTENCE_END.split(rest)[0]
        said = _REASON.split(sentence)[0]
        if _RETRACTION.search(rest) or re.match(r"(?i)\W*(?:correct|right|consistent|reasonable|indeed)\b", said):
            continue
        # A plain "Answer:" often opens the working, and "the answer is" after a box is often a remark about it.
        working = mark["stated"].lower() == "answer" and len(_NUMBER.findall(said)) > 1
        if numeric and (working or (not _NUMBER.match(_bare(said)) and _is_words(_bare(said)))):
            continue
        if said and not (boxed and _is_words(_bare(said)) and re.search("[a-z]{3}", said)):
            return said
    return boxed


def _is_words(text: str) -> bool:
    """Whether it is text, which must not be read as a product of letters, a subtraction or a ratio."""
    if _quantity(text):
        return False
    if re.fullmatch(r"[^\W\d][\w.']*|\d+(?:-\d+)+|\d+(?:[/.]\d+){2,}|\d+:\d\d\b.*", text):
        return not re.fullmatch(rf"{_FUNCTION}|[a-z]_\w", text)
    letters = re.sub(
        rf"\\(?:begin|end|operatorname)\{{\w+\}}|\\[A-Za-z]+|{_FUNCTION}|\band\b|(?<=\d)[a-z]{{3}}\b", "", text
    )
    if re.search(r"[\\^=]", text):
        return bool(re.search(r"[^\W\d]{3} [^\W\d]{2}", _without_unit(letters)))
    return bool(re.search(r"[^\W\d]{3}", letters)) or not re.search(r"[\d+<>/(]|\b[a-z] ?- ?[a-z]\b", text)


def _words(text: str) -> str:
    text = _bare(text).casefold().strip("!#. ")
    return re.sub(r"^(?:the|an?) |(?<=\W) | (?=\W)", "", _SPELLED.get(text, text))


def _says(reply: str, key: str) -> bool:
    """Whether the reply's answer is the text `key`.

    Only one place in a reply counts, so naming several candidates gains nothing.
    """
    wanted, length = _words(key), len(key.split())
    marked = _marked(reply, numeric=False)
    text = _tidy(reply[:_LONGEST]) if marked is None else marked
    if _words(text) == wanted:
        return True
    text = re.sub(r"(?i)^(?:sure|ok|okay|hmm|well|certainly|of course)[,.!]+\s+", "", text)
    text = re.sub(r"(?i)^(\W*(?:yes|no|true|false)\**)(?:,| -| ?—) ?(?=[\w']+ \w)", r"\1. ", text)
    opening, *others = _SENTENCE_END.split(text)
    opening = _REASON.split(opening)[0]
    if marked is not None:
        return _words(re.sub(r" \([^()]*\)\W*$", "", opening)) == wanted and not _DOUBT.search(opening)
    if len(_words(opening).split()) <= length and opening.count(":") == key.count(":") and not _RETRACTION.search(text):
        guesses = (len(other.split()) <= length or re.match(r"(?i)or\b|maybe", other) for other in others)
        return _words(opening) == wanted and not any(guesses)
    return _concludes(_SENTENCE_END.split(_ending(reply)), key)


def _concludes(sentences: list[str], key: str) -> bool:
    wanted = _words(key)
    if len(stressed := [sentence for sentence in sentences if _BOLD.search(sentence)]) == 1:
        sentences = stressed
    # In "The metal is tin. It bends when it is warm.", the second sentence only describes the answer.
    remark = re.compile(rf"(?:It|Its|It's|They|He|She)(?: \S+){{{len(key.split()) + 3},}}")
    if re.match(r"The .* (?:is|was|are) ", sentences[0]) and all(map(remark.fullmatch, sentences[1:])):
        sentences = sentences[:1]
    last = _REASON.split(sentences[-1])[0]
    if _DOUBT.search(re.sub(rf"(?i)\b{re.escape(key)}\b", "", last)) or last.endswith("?"):
        return False
    if bold := _BOLD.findall(last):
        return set(map(_words, bold)) == {wanted}
    if subject := re.match(r"(?i)(?!(?:the|it|this|that|so|thus|therefore)\b)(.+?) (?:is|are|was) the \w", last):
        return _words(subject[1]) == wanted
    leads = re.finditer(r"(?i)^|: |\b(?:is|are|was|were|be|it's|by|in|called|get|so|thus|therefore)\b,? ", last)
    return any(_words(last[lead.end() :]) == wanted for lead in leads)


def _choice(reply: str) -> set[str]:
    """The letters that the reply picks."""
    marked = _marked(reply, numeric=False)
    text = _ending(reply) if marked is None else marked
    if letter := _LETTER.fullmatch(_bare(text)):
        return {letter[1]}
    sentences = [_REASON.split(_bare(sentence))[0] for sentence in _SENTENCE_END.split(text)]
    labels = [label for each in sentences if (label := re.match(r"\(?([A-J]|[a-j](?=\)))(?:[.):]|$| -)", each))]
    last = next((sentence for sentence in reversed(sentences) if _CHOICE.search(sentence)), "")
    picks = {label[1] for label in labels}
    if len(picks) == 1 and labels[0].string == sentences[0] and not _RETRACTION.search(text):
        # The reply opens with its choice, and may go on to say what is wrong with the others.
        return picks | set(re.findall(r"(?:[Oo]r|and|^\(?[A-J][.)]) \(?([A-J])(?:[.)]|$)", text))
    if any(label.string == last for label in labels):
        return picks
    return set() if _DOUBT.search(last) or re.search(r"wrong|incorrect", last) else set(_CHOICE.findall(last))


def _first_number(text: str) -> str:
    """The number that the text opens with, unless it goes on to work with it or to offer another."""
    number = _NUMBER.match(text := _bare(text))
    working = re.compile(rf"[ ,]*(?:and )?(?:\d|{_OPERATOR})|.*(?:=|\b(?:or|so|makes?|gives?)\b)")
    return _with_unit(number) if number and not working.match(text, number.end()) else ""


def _last_number(text: str) -> str:
    """The last number with its unit, or the formula it is part of. Empty if it is negated or one of several guesses."""
    # The working in "18 (9 * 2)" and the denial in "18, not 17" are not the answer.
    text = re.sub(rf"(?<=[\w*$] )\([^()=]*\d ?{_OPERATOR} ?\$?\d[^()=]*\)\W*$|,? \(?\bnot \$?-?[\d.,]+", "", text)
    sentence = _SENTENCE_END.split(text)[-1]
    bold = _BOLD.findall(sentence)
    if len(bold) == 1 and _quantity(_bare(bold[0])) and not _DOUBT.search(sentence):
        return str(bold[0])
    text = _unwrapped(text)
    # The digit in CO2 or in cm^2 is no number of its own.
    numbers = [each for each in _NUMBER.finditer(text) if not _NAME_BEFORE.search(text[: each.start()][-9:])]
    if not numbers:
        spelled = re.search(r"(?:^|\b(?:is|are|has) )(\w+)(?: \w+s)?\.?$", text.lower())
        return _SPELLED.get(spelled[1], "") if spelled else ""
    before, after = text[: numbers[-1].start()][-60:], text[numbers[-1].end() :]
    restated = after.startswith(" =") or len({number[0] for number in numbers[-2:]}) == 1
    if (_LISTED.search(before) and not restated) or re.search(r"(?:\bnot|n't)(?: be| equal(?: to)?)? $", before):
        return ""
    if _PART_BEFORE.search(before) or _PART_AFTER.match(after):
        return _last_formula(text)
    return _with_unit(numbers[-1])


def _with_unit(number: re.Match[str]) -> str:
    if _PART_AFTER.match(number.string, number.end()):
        return ""
    unit = _UNIT.match(number.string, number.end())
    return number[0] + (unit[0] if unit else "")


def _last_formula(text: str) -> str:
    text = _MATHS.sub(lambda span: span[0].replace("\n", " "), text)
    for sentence in reversed(_SENTENCE_END.split(text)):
        claim = _REASON.split(sentence)[0]
        formulas = [part for part in _PROSE.split(claim) if re.search(r"[\d\\$^+=]", part)]
        if formulas:
            return "" if re.search(r"\bnot\b|n't\b", claim) else formulas[-1]
    return ""


def _quantity(text: str) -> _Quantity | None:
    """The text's value, if it is one number and perhaps a unit."""
    number = _NUMBER.match(text := _SPELLED.get(text.lower(), text))
    if not number or ((unit := text[number.end() :]) and not _UNIT.fullmatch(text, number.end())):
        return None
    top = Fraction(re.sub("[, ]", "", number["top"] or number["over"] or number["digits"]))
    bottom = Fraction(re.sub("[, ]", "", number["bottom"] or number["under"] or "1"))
    if not bottom:
        return None
    places = len((number["digits"] or "").partition(".")[2])
    value = int(number["whole"] or 0) + top / bottom
    if repeating := number["repeating"]:
        value += Fraction(int(repeating), (10 ** len(repeating) - 1) * 10**places)
    # A float's last digits are noise, so no more than twelve places count.
    places = min(places, 12)
    rounded = places >= 6 and value * 10**places >= 10**5 and not (number["power"] or repeating)
    scale = Fraction(10) ** _POWERS.get(number["scale"], 0)
    sign = -1 if "-" in (number["sign"] or "") or number["late_sign"] else 1
    name = (number["currency"] or re.split(r"[ /^]|\bin [a-z]", unit.strip().lower())[0]).strip(" .")
    return _Quantity(
        value=sign * value * scale * Fraction(10) ** int(number["power"] or 0),
        scale=scale,
        unit=_UNITS.get(name) or _UNITS.get(name.removesuffix("s")),
        places=places if rounded else None,
    )


def _without_unit(text: str) -> str:
    starts = (space.start() for space in re.finditer(r"(?<=[\w})]) (?=[A-Za-z]{2})|°", text))
    return next((text[:start] for start in starts if _UNIT.fullmatch(text, start)), text)


def _equal(said: str, key: str) -> bool:
    if said.replace(" ", "") == key.replace(" ", "") and not re.search(r"\d \d", said + key):
        return True
    wanted = _wanted_number(key)
    if wanted and not re.search(r"[<>!]=|(?:[,;]|\bor\b|\band\b).*=", said):
        said = _bare(re.split(r"=|\\approx", said)[-1])
    given = _quantity(said)
    if wanted and given:
        return _same_number(given, wanted)
    if not said or (_is_words(said) and not re.fullmatch(r"[a-z]{1,2}", said)):
        return False
    if wanted:
        return _same_constant(said, wanted)
    # math-verify ignores the base in 52_8.
    bases = [re.findall(r"\d_\{?(\d+)", text) for text in (said, key)]
    if all(bases) and bases[0] != bases[1]:
        return False
    # math-verify would round any small key to match 0.0.
    if given and given.value == 0:
        said = "0"
    return equivalent(_latex(said), _latex(key))


def _same_number(given: _Quantity, wanted: _Quantity) -> bool:
    if given.unit and wanted.unit and given.unit != wanted.unit:
        return False
    # A question that asks for a percentage or for millions often has a bare number as its key.
    values = [given.value, given.value / given.scale] if wanted.scale == 1 else [given.value]
    if wanted.scale < 1 and given.scale == 1:
        values.append(given.value * wanted.scale)
    places = min(filter(None, (given.places, wanted.places)), default=None)
    return any(
        round(value, places) == round(wanted.value, places) if places else value == wanted.value for value in values
    )


def _same_constant(said: str, wanted: _Quantity) -> bool:
    """A sum or a product has no value here, or a policy could score by copying the question into a box."""
    if (value := constants.value_of(_latex(said))) is None:
        return False
    is_exact = abs(value - wanted.value) <= abs(wanted.value) / 10**constants.DIGITS
    return is_exact or _same_number(_Quantity(value, Fraction(1), None, None), wanted)


def _latex(text: str) -> str:
    text = _without_unit(text).replace("$", "").replace("°", "").replace("%", r"\%")
    return re.sub(r"(?<![\\A-Za-z])(?=(?:pi|sin|cos|tan|cot|csc|log|ln|exp)\b)", r"\\", text)
