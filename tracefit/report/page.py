"""A report as HTML that needs no network. The template escapes all that it is given, apart from `Markup`."""

import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from tracefit.errors import printable
from tracefit.report.facts import Facts
from tracefit.report.plot import in_text_colour, memory_svg
from tracefit.transforms.budget import format_bytes

_PLAIN = re.compile(r'<span class="[npow]">([^<]*)</span>')
_LEXER, _FORMATTER = PythonLexer(ensurenl=False), HtmlFormatter(nowrap=True)


def _highlighted(code: str) -> Markup:
    """Pygments escapes it. Names and punctuation need no colour, and are most of it."""
    return Markup(_PLAIN.sub(r"\1", highlight(code, _LEXER, _FORMATTER).rstrip("\n")))


def render(facts: Facts, summary: Sequence[str], is_whole_page: bool) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"bytes": format_bytes, "python": _highlighted, "name": lambda x: printable(x or "the model")}
    plot = Markup(in_text_colour(memory_svg(facts)))
    return templates.get_template("page.html").render(facts=facts, summary=summary, plot=plot, is_whole=is_whole_page)
