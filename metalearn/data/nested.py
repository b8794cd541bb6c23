"""Lists and objects inside a row, in the several forms that tools store them in."""

import ast
import json
import re
from typing import Any

from metalearn.data.workbook import SPREADSHEET_ERRORS, DateCell

# In what pandas writes of a list or object: a quoted text, or NumPy's wrapping of an array.
_PRINTED = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?P<gap>\s+(?=['"]))?|array|,\s*dtype=[^)]*"""
)


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, an object of parallel lists as a list of objects, or else [value]."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and value and all(isinstance(one, list) for one in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def answer_cell(cell: Any, passage: str) -> Any:
    """Return the list or object that a table's cell spells out, or else the cell as it is.

    Text that stands in the passage, like `[1]`, is only text. Raises ValueError with the cause.
    """
    if not isinstance(cell, str) or cell.strip() in passage:
        return cell
    if isinstance(cell, DateCell):
        raise ValueError(f"the answer is stored as the date {cell}. Format its column as text")
    text = cell.strip()
    if text in SPREADSHEET_ERRORS:
        raise ValueError(f"the answer is a spreadsheet's error, {text}")
    if not re.match(r"""\[\s*[\[\]{('"\d-]|\{\s*['"}]""", text):
        return cell
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        pass
    try:
        return json.loads(json.dumps(ast.literal_eval(_PRINTED.sub(_as_literal, text))))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise ValueError(f"the answer {text[:60]!r} is not a valid list or object") from None


def _as_literal(found: re.Match[str]) -> str:
    """NumPy puts no commas between texts, and Python would join them into one."""
    return (found["text"] or "") + ("," if found["gap"] else "")
