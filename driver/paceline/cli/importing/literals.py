"""Reads the Python in RL Zoo's strings, such as "dict(net_arch=[64, 64])", and runs none of it."""

import ast
import warnings
from typing import Any


def read_literal(text: str) -> Any:
    """A part that is no literal, such as `nn.ReLU`, stays text. Raises `ValueError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for an unknown escape
            return _value_of(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"is not a Python expression: {error.msg}") from error
    except (RecursionError, MemoryError) as error:
        raise ValueError("is nested too deeply") from error


def _value_of(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(k.arg for k in node.keywords):
            return {keyword.arg: _value_of(keyword.value) for keyword in node.keywords}
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            pairs = zip(node.keys, node.values, strict=True)
            return {_value_of(key): _value_of(value) for key, value in pairs if key}
        case ast.List() | ast.Tuple():
            return list(map(_value_of, node.elts))
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(int() | float() as number)):
            return -number
    return ast.unparse(node)
