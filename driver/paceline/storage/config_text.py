"""Settings from and to YAML or JSON text. Files and arguments share this one reading."""

import io
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from math import isfinite
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.scanner import Scanner

from paceline_core.settings.entries import path_of
from paceline_core.settings.kinds import Kind, kind_of

# Besides YAMLError, the loader lets these out: for a date such as 2026-13-01, a mapping used as a
# key, `!!bool maybe`, and brackets nested thousands deep.
PARSE_ERRORS = (YAMLError, ValueError, TypeError, KeyError, RecursionError)
# Text in YAML 1.2, but not in YAML 1.1 or in Python. As text, each would count as true.
_AMBIGUOUS_WORDS = {
    **dict.fromkeys(["y", "yes", "on", "true"], "true"),
    **dict.fromkeys(["n", "no", "off", "false"], "false"),
    "null": "null",
}

_MOST_EXPANDED_BYTES = 1 << 20
_MOST_SMALL_BYTES = 16 << 10  # a larger config is written with `LARGE` as its first line
_MOST_PROBLEMS = 5  # of one setting, which may be a whole map of such words
_STR, _NULL, _BOOL, _MERGE = (f"tag:yaml.org,2002:{n}" for n in ("str", "null", "bool", "merge"))
_OLDER_BOOLEAN = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
_IPV6 = re.compile(r"[\da-f]*:[\da-f]*:[\da-f:.]*(%\w+)?", re.IGNORECASE)
_NO_BREAK = "[\xa0\u2007\u202f]"  # which text copied from a web page or a chat often has
_USE_PLAIN_SPACES = "replace the no-break spaces with plain ones"
# Where a plain space would have been syntax, or a thousands separator. Inside text they may stay.
_MISPLACED_SPACE = re.compile(rf"(^-?|:){_NO_BREAK}|{_NO_BREAK}(#|$)|^\d+({_NO_BREAK}\d+)+$")
_ADVICE = {  # by what the line of an error holds
    _IPV6.pattern: "put an IPv6 address in quotes",
    r"^ *\t": "indent with spaces",
    _NO_BREAK: _USE_PLAIN_SPACES,
    r"[\s\[,]\*": 'put text that begins with * in quotes, as in "*_0"',
    r"\w:\[": "put a space after the colon",
}
_YAML_IN_PLACE_OF_TEXT = re.compile(r"""null|Null|NULL|~|"[^"]*"|'[^']*'""")

LARGE = "# A large config, as Paceline wrote it. With this first line, it may have any size."


class Reading(NamedTuple):
    value: Any
    problems: list[str]  # what is repeated, or has two meanings


def read_json(data: bytes) -> Reading:
    problems: list[str] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(key for key, _ in pairs)
        problems.extend(_duplicate(key) for key in counts if counts[key] > 1)
        return dict(pairs)

    if isinstance(loaded := json.loads(data, object_pairs_hook=as_dict), dict):
        for key, typed in json.loads(data, parse_int=str, parse_float=str).items():
            if kind_of(key) in (Kind.TEXT, Kind.TEXTS):
                loaded[key] = json.dumps(typed) if isinstance(typed, bool) else typed
    return Reading(loaded, problems)


def read_yaml(data: bytes, stored: bool = False) -> Reading:
    """In what Paceline has `stored`, no word is ambiguous: each has its meaning in YAML 1.2."""
    document = _Document(data, stored)
    if isinstance(root := document.root, MappingNode):
        document.yaml.constructor.flatten_mapping(root)
        root.value = [(key, document.setting(str(key.value), node)) for key, node in root.value]
    return Reading(document.build(root), [f"line {n}: {why}" for n, why in document.problems])


def read_older_yaml(data: bytes) -> Reading:
    """As PyYAML reads it: `yes` and `off` are booleans, and of a repeated key the last one wins."""
    document = _Document(data)
    nodes, seen = [document.root], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, MappingNode):
            last = {str(key.value): (key, value) for key, value in node.value if key.tag != _MERGE}
            node.value = [*(pair for pair in node.value if pair[0].tag == _MERGE), *last.values()]
            nodes += [value for _, value in node.value]
        elif isinstance(node, SequenceNode):
            nodes += node.value
        elif _OLDER_BOOLEAN.fullmatch(_plain_text(node)):
            node.tag = _BOOL
    repeats = [f"line {n}: repeats a key, and this value is taken" for n, _ in document.problems]
    return Reading(document.build(document.root), repeats)


def read_value(key: str, text: str) -> Reading:
    """Reads `key=text`. The shell has taken any quotes, so text needs none: `name=run #2`."""
    kind = kind_of(key)
    is_text = kind is Kind.TEXT or (kind is Kind.TEXTS and not text.startswith("["))
    if re.search(rf"{_NO_BREAK}[\w.]+=", text):  # the shell did not split two arguments there
        return Reading(None, [_USE_PLAIN_SPACES])
    if is_text and not _YAML_IN_PLACE_OF_TEXT.fullmatch(text):
        return Reading(text, [])
    try:
        document = _Document(text)
        if path_of(key) and _loses_a_comment(document.root, text):
            return Reading(text, [])
        value = document.build(document.root and document.setting(key, document.root))
    except PARSE_ERRORS as error:
        return Reading(None, [f"not a YAML value: {describe(error)}"])
    return Reading(value, [why for _, why in document.problems])


def read_values(key: str, text: str) -> Reading:
    """Reads `key=a,b,...` as a list."""
    try:
        document = _Document(f"[{text}]")
        if not isinstance(document.root, SequenceNode):
            raise ValueError("its brackets do not match")
        values = [document.build(document.setting(key, node)) for node in document.root.value]
    except PARSE_ERRORS as error:
        return Reading([], [f"expected key=a,b,...: {describe(error)}"])
    return Reading(values, [why for _, why in document.problems])


def _loses_a_comment(root: Node | None, text: str) -> bool:
    """Whether it is text such as `#fff` or `run #2`."""
    return root is None or (isinstance(root, ScalarNode) and not root.style and " #" in text)


def _other_meaning(word: str) -> str | None:
    """Lower-case `none` is left out: it is a usual name for a choice, as in `reduction: none`."""
    return "null" if word in ("None", "NONE") else _AMBIGUOUS_WORDS.get(word.lower())


def describe(error: Exception) -> str:
    """One line for any of `PARSE_ERRORS`, with advice for the usual mistakes."""
    if isinstance(error, json.JSONDecodeError) and re.match(_NO_BREAK, error.doc[error.pos :]):
        return f"line {error.lineno}: {_USE_PLAIN_SPACES}"
    if not (isinstance(error, MarkedYAMLError) and (mark := error.problem_mark)):
        return " ".join(str(error).split())
    # After a colon, a no-break space makes text of the line, and YAML fails only on a later one.
    before = (getattr(mark, "buffer", None) or "")[: getattr(mark, "pointer", 0)]
    if found := re.search(rf"\w:{_NO_BREAK}", before):
        lines_back = before.count("\n", found.start())
        return f"line {mark.line + 1 - lines_back}: {_USE_PLAIN_SPACES}"
    line = mark.get_snippet() or ""
    advice = "".join(f"; {how}" for sign, how in _ADVICE.items() if re.search(sign, line))
    return f"line {mark.line + 1}: {error.problem}{advice}"


class _Scanner(Scanner):
    """Accepts two things that YAML 1.2 allows and ruamel refuses."""

    def check_value(self) -> bool:
        """`::1` is text, also between braces."""
        return self.reader.peek(1) != ":" and bool(super().check_value())

    def scan_to_next_token(self) -> None:
        """A tab is white space, except as indentation."""
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            blanks = 1
            while (following := self.reader.peek(blanks)) in " \t":
                blanks += 1
            if self.allow_simple_key and following not in "#\r\n\0":
                return
            self.reader.forward(blanks)
            super().scan_to_next_token()


class _Document:
    """YAML as nodes, which still have each value as it was typed."""

    def __init__(self, text: bytes | str, stored: bool = False) -> None:
        self.yaml = YAML(typ="safe", pure=True)  # YAML 1.2, in which 1e-3 is a number
        self.yaml.Scanner = _Scanner
        self.yaml.allow_duplicate_keys = True  # they are named with all other faults
        self.root: Node | None = self.yaml.compose(text)
        self.problems: list[tuple[int, str]] = []  # each with its line
        self._stored = stored
        self._sizes: dict[Node, int] = {}
        most = max(_MOST_EXPANDED_BYTES, 2 * len(text))
        if self.root and self._expanded_size(self.root) > most:
            raise ValueError(f"its aliases and merge keys stand for more than {most >> 20} MiB")

    def setting(self, key: str, node: Node) -> Node:
        """The node as that setting reads it."""
        kind = kind_of((path_of(key) or [key])[0])
        if kind is Kind.KEYWORDS and not self._stored:
            for found, why in islice(_ambiguities(node, key), _MOST_PROBLEMS):
                self.problems.append((found.start_mark.line + 1, why))
        if kind is Kind.TEXTS and isinstance(node, SequenceNode):
            return SequenceNode(node.tag, list(map(_as_text, node.value)))
        return _as_text(node) if kind in (Kind.TEXT, Kind.TEXTS) else node

    def build(self, node: Node | None) -> Any:
        return node and self.yaml.constructor.construct_document(node)

    def _expanded_size(self, node: Node) -> int:
        """Checks keys and spaces. Returns about how many bytes it would take without aliases."""
        if isinstance(node, ScalarNode):
            if not (self._stored or node.style) and _MISPLACED_SPACE.search(node.value):
                problem = f"{reprlib.repr(node.value)}: {_USE_PLAIN_SPACES}, or use quotes"
                raise ValueError(f"line {node.start_mark.line + 1}: {problem}")
            return len(node.value) + 1
        if node not in self._sizes:
            parts = node.value
            if isinstance(node, MappingNode):
                self._note_duplicates([key for key, _ in parts if isinstance(key, ScalarNode)])
                parts = [each for pair in parts for each in pair]
            self._sizes[node] = 1 + sum(map(self._expanded_size, parts))
        return self._sizes[node]

    def _note_duplicates(self, keys: list[ScalarNode]) -> None:
        seen = set()
        for node in keys:
            key = node.value if node.tag == _MERGE or node.value == "=" else self.build(node)
            if key in seen:
                self.problems.append((node.start_mark.line + 1, _duplicate(node.value)))
            seen.add(key)


def _duplicate(key: str) -> str:
    return f'found duplicate key "{key}"; keep one of them'


def _as_text(node: Node) -> Node:
    if address := _bracketed_address(node):
        return ScalarNode(_STR, f"[{address}]")
    is_word = isinstance(node, ScalarNode) and node.tag != _NULL
    return ScalarNode(_STR, node.value) if is_word else node


def _ambiguities(node: Node, name: str) -> Iterator[tuple[Node, str]]:
    """Values with two meanings. A key is never true or false, so `y` and `on` are safe there."""
    if (word := _plain_text(node)) and (meant := _other_meaning(word)):
        yield node, f"{name}: {word} is ambiguous; write {meant}, or '{word}' for the text"
    elif address := _bracketed_address(node):
        ways = f"'[{address}]' for the text, or ['{address}'] for a list"
        yield node, f"{name}: [{address}] is ambiguous; write {ways}"
    elif isinstance(node, SequenceNode):
        for item in node.value:
            yield from _ambiguities(item, name)
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            if value.tag == _NULL and not value.value and re.search("[:=]", _plain_text(key)):
                ways = "`key: value`, with a space after the colon; or put text in quotes"
                yield key, f"{name}: {key.value} is read as a key; write each entry as {ways}"
            yield from _ambiguities(value, f"{name}.{key.value}")


def _plain_text(node: Node) -> str:
    """Empty unless it is text without quotes."""
    is_plain = isinstance(node, ScalarNode) and not node.style and node.tag == _STR
    return node.value if is_plain else ""


def _bracketed_address(node: Node) -> str | None:
    """`[::1]` is a list to YAML. A time of day, 12:30:00, is no address."""
    if not (isinstance(node, SequenceNode) and node.flow_style and len(node.value) == 1):
        return None
    text = _plain_text(node.value[0])
    return text if _IPV6.fullmatch(text) and ("::" in text or text.count(":") == 7) else None


def to_yaml(mapping: Mapping[str, Any], compact: bool = False) -> str:
    """Writes settings so that they read back the same, both as stored and as a user's input.

    Large ones are in JSON if they can be, which is YAML too and is read a hundred times faster.
    With `compact`, a list of numbers or a schedule takes one line.
    """
    if _is_json(mapping):
        entries = (json.dumps({k: v}, default=np.generic.item)[1:-1] for k, v in mapping.items())
        if len(lines := ",\n".join(entries)) > _MOST_SMALL_BYTES:
            return f"{LARGE}\n{{\n{lines}\n}}\n"
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _CompactRepresenter if compact else _Representer
    yaml.default_flow_style = False
    yaml.width = 1 << 30  # a folded line may come back with other spaces
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(mapping, stream)
    text = stream.getvalue()
    return f"{LARGE}\n{text}" if len(text) > _MOST_SMALL_BYTES else text


def _is_json(value: Any) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is dict:
        return all(type(key) is str and _is_json(entry) for key, entry in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return type(value) in (str, int, bool, NoneType) or (type(value) is float and isfinite(value))


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        quoted = _other_meaning(text) or not text.isprintable()
        return self.represent_scalar(_STR, text, style='"' if quoted else None)

    def represent_number(self, number: np.generic) -> Any:
        return self.represent_data(number.item())


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_multi_representer(np.generic, _Representer.represent_number)


class _CompactRepresenter(_Representer):
    def represent_sequence(self, tag: Any, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, _has_only_numbers(sequence))


def _has_only_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_has_only_numbers, value))
    return isinstance(value, int | float)
