"""Tables as Markdown, LaTeX and CSV, with users' text escaped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "−": "$-$",
    "★": r"$\star$",
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
}


@dataclass(frozen=True)
class Table:
    """A table of plain text, which any of the formats can set."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def figure_text(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def size_text(count: int) -> str:
    """A number of bytes."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def metrics_text(scores: dict[str, Any]) -> str:
    """A split's scores in a line. DROP's `em` and `f1` only repeat one of its two metrics."""
    hidden = ("n", "em", "f1") if "official_f1" in scores else ("n",)
    figures = {
        name: x for name, x in scores.items() if name not in hidden and not isinstance(x, dict)
    }
    return ", ".join(f"{name} {value:.2f}" for name, value in figures.items())


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(map(markdown_text, line))} |\n" for line in (header, *rows))
    return "".join([first, "|" + " --- |" * len(header) + "\n", *rest])


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def latex_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], note: str) -> str:
    """Return a LaTeX table, which needs the booktabs and adjustbox packages."""
    first, *rest = (" & ".join(map(latex_text, line)) + r" \\" for line in (header, *rows))
    tabular = [
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
        r"\toprule",
        first,
        r"\midrule",
        *rest,
        r"\bottomrule",
    ]
    caption = rf"\caption{{{latex_text(f'{title}. {note}')}}}"
    box = [
        r"\begin{adjustbox}{max width=\textwidth}",
        *tabular,
        r"\end{tabular}",
        r"\end{adjustbox}",
    ]
    return "\n".join([r"\begin{table*}", r"\centering", *box, caption, r"\end{table*}", ""])


def csv_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_spreadsheet_text, row) for row in (header, *rows))
    return text.getvalue()


def _spreadsheet_text(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running the text as a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        else value
    )
