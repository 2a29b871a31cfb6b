"""Numbers as they are written in prose, Markdown and LaTeX."""

import re
from decimal import Context, Decimal

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,3}(?: \d{3}){1,5}(?![\d/])|\d+)(?:\.\d+)?"
_SCALES = {"k": 3, "thousand": 3, "million": 6, "billion": 9}
# Matches in text that has been through `plain`. The hyphen of "10-3" or "day-3" is no sign.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%-])-)?"
    r"(?<!\d)(?:(?:(?P<whole>\d+) )?(?P<above>\d+)/(?P<below>[1-9]\d*)(?![.,]?\d)"
    rf"|(?P<digits>{_DIGITS}|(?<![\w.])\.\d+))"
    r"(?:(?:e| ?x ?10\^)(?P<power>[-+]?\d{1,2})(?!\d)|(?P<scale>k| thousand| [mb]illion)\b)?",
    re.IGNORECASE,
)

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes, which models copy from the examples
        (r"[\N{MINUS SIGN}\N{EN DASH}]", "-"),
        (r"\{,\}|,\\! ?|,\\,", ","),
        (r"(?<=\d)\\?['\N{RIGHT SINGLE QUOTATION MARK}_](?=\d{3}(?!\d))", ","),
        (r"\{\.\}", "."),
        (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
        (r"\\[dt]?frac(\d)(\d)", r" \1/\2"),
        (r"- (?=\d+/)", "-"),
        (r"\\times|\\cdot|\N{MULTIPLICATION SIGN}", "x"),
        (r"\\(?:mathbf|textbf|boldsymbol)\{([^{}]*)\}", r"**\1**"),
        (r"\\(?:text|textrm|mathrm|mbox)\{([^{}]*)\}", r"\1"),
        (r"\^\{([-+]?\d+)\}", r"^\1"),
        (r"(?<=[a-zA-Z])\^\d|(?<=\d):00\b", ""),  # the 2 of "m^2", and the 00 of "7:00"
        (r"\\?[$€£¥₹]|\\[()\[\]!]|\\(?=%)", ""),
        (r"(?:[^\S\n]|\\[,;: ]|~)+", " "),
    )
]


def plain(text: str) -> str:
    """Removes currency signs and LaTeX typesetting. LaTeX bold becomes Markdown bold."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def value(number: re.Match[str]) -> Decimal:
    """The value of a match of NUMBER."""
    context = Context(prec=100, traps=[])  # a model that is stuck can write digits without end
    if number["digits"]:
        size = Decimal(re.sub("[, ]", "", number["digits"]))
    else:
        fraction = context.divide(Decimal(number["above"]), Decimal(number["below"]))
        size = context.add(Decimal(number["whole"] or 0), fraction)
    power = int(number["power"] or _SCALES.get((number["scale"] or "").strip().casefold(), 0))
    return context.scaleb(size.copy_negate() if number["minus"] else size, power)
