"""Reading YAML 1.2, where 1e-5 is a number and `no` is Norwegian.

YAML guesses a value's type from its looks, so `007` would become 7 and `2024-01-02` a date. Here,
keys and the values of settings that take text stay as they were written.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import NoneType
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from metalearn.config.setting_types import Expected
from metalearn.errors import UserError

_PREFIX = "tag:yaml.org,2002:"
_GUESSED = {"int": int, "float": float, "bool": bool}
_ALWAYS_TEXT = ("timestamp", "value", "merge", "yaml")


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Read a file's settings."""
    with _reading(origin) as yaml:
        node = yaml.compose(text)
        return _construct(yaml, node, Expected(), python=False) if node else None


def parse_value(name: str, text: str) -> Any:
    """Read the value of `name=text`, from a command line.

    It is YAML only if it is a `[list]`, a `{map}` or quoted. Anything else is one plain value, in
    which no character is special. `None` is null, because `wandb agent` writes Python's values.
    """
    expected, stripped = Expected().under(name), text.strip()
    is_plain_text = expected.is_plain_text and not name.startswith("axes.")
    with _reading(f"{name}={text}") as yaml:
        node = None
        if stripped.startswith(("[", "{")) and not is_plain_text:
            node = yaml.compose(stripped)
            if node.end_mark.index < len(stripped):
                raise UserError(f"{name}={text}: there is more after the closing bracket")
        elif stripped.startswith(("'", '"')):
            with suppress(YAMLError):  # then it is text that only begins with a quotation mark
                quoted = YAML(typ="safe", pure=True).compose(stripped)
                if isinstance(quoted, ScalarNode) and quoted.end_mark.index == len(stripped):
                    node = quoted
        elif stripped and is_plain_text and not expected.takes(NoneType):
            return text
        if node is None:
            tag = yaml.resolver.resolve(ScalarNode, stripped, (True, False))
            node = ScalarNode(tag, text if expected.takes(str) else stripped)
        return _construct(yaml, node, expected, python=True)


@contextmanager
def _reading(origin: str) -> Iterator[YAML]:
    try:
        yield YAML(typ="safe", pure=True)  # the parser in C is YAML 1.1
    except RecursionError:
        raise UserError(f"{origin}: nested hundreds of levels deep") from None
    # ruamel lets the others out, for an escape like "\UFFFFFFFF" or a directive like %YAML 1.9.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{origin}{where}: {problem or error}") from None


def _construct(yaml: YAML, root: Node, expected: Expected, python: bool) -> Any:
    def settle(node: Node, expected: Expected) -> None:
        """Give each scalar below `node` the tag that its setting calls for."""
        kind = str(node.tag).removeprefix(_PREFIX)
        if isinstance(node, ScalarNode):
            if python and node.value == "None" and not node.style:
                is_text = expected.takes(str) and not expected.takes(NoneType)
                node.tag = _PREFIX + ("str" if is_text else "null")
            elif kind in _ALWAYS_TEXT or (kind in _GUESSED and not is_typed(node, kind, expected)):
                node.tag = _PREFIX + "str"
            elif kind not in (*_GUESSED, "str", "null"):
                raise _problem(node, f"the tag {node.tag} is not supported. Put text in quotes")
        elif kind not in ("seq", "map"):
            raise _problem(node, f"the tag {node.tag} is not supported")
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    raise _problem(key, "a name cannot be a list or a map. Put text in quotes")
                if key.tag == _PREFIX + "merge":
                    settle(value, expected)
                else:
                    key.tag = _PREFIX + "str"
                    settle(value, expected.under(key.value))
        else:
            for item in node.value:
                settle(item, expected.items())

    def is_typed(node: ScalarNode, kind: str, expected: Expected) -> bool:
        if expected.takes(str) and not expected.takes(_GUESSED[kind]):
            return False
        try:
            getattr(yaml.constructor, f"construct_yaml_{kind}")(node)
        except ValueError, LookupError:  # it only looks like a number, as `0x_` does
            return False
        return True

    settle(root, expected)
    return yaml.constructor.construct_document(root)


def _problem(node: Node, problem: str) -> YAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
