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
    """The code as HTML, which Pygments escapes. Names and punctuation, which are most of it, get no colour."""
    return Markup(_PLAIN.sub(r"\1", highlight(code, _LEXER, _FORMATTER).rstrip("\n")))


def render(facts: Facts, summary: Sequence[str], advice: Sequence[str], is_whole_page: bool) -> str:
    """The report as a whole HTML page, or as a fragment for a notebook."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"bytes": format_bytes, "python": _highlighted, "name": lambda x: printable(x or "the model")}
    plot = Markup(in_text_colour(memory_svg(facts)))
    page = templates.get_template("page.html")
    return page.render(facts=facts, summary=summary, advice=advice, plot=plot, is_whole=is_whole_page)
