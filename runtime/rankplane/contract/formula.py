"""Arithmetic over named columns, for score formulas and features. The text is parsed to a tree, never evaluated."""

import ast
import re
from typing import NamedTuple

from rankplane.contract.errors import InvalidError, suggestion

MAX_LENGTH = 1024
_MAX_DEPTH = 64

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "pow",
    ast.USub: "negate",
}
_FUNCTIONS = {"abs": 1, "exp": 1, "log": 1, "log1p": 1, "sqrt": 1, "min": 2, "max": 2, "pow": 2, "clip": 3}
# A column may be called `class` or `7d_clicks`, or anything at all in backticks, which Python's grammar would refuse.
_FIELD = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.(?:\w+|`[^`]+`))+")
_STAND_IN = re.compile(r"\b__field(\d+)__\b")


class Call(NamedTuple):
    function: str
    arguments: tuple["Tree", ...]


Tree = float | str | Call
"""A number, a name or a call."""


class Formula:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InvalidError(f"a formula may have {MAX_LENGTH} characters, and this one has {len(text)}")
        self.text = " ".join(text.split())
        self.names: list[str] = []
        self._fields: dict[str, str] = {}
        try:
            parsed = ast.parse(_FIELD.sub(self._stand_in, self.text), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InvalidError(f'formula "{self.text}" is not valid arithmetic') from None
        self.tree = self._tree(parsed.body, 0)

    def _stand_in(self, field: re.Match[str]) -> str:
        name = f"__field{len(self._fields)}__"
        self._fields[name] = field[0].replace("`", "")
        return name

    def _written(self, node: ast.expr) -> str:
        return _STAND_IN.sub(lambda name: self._fields.get(name[0], name[0]), ast.unparse(node))

    def _tree(self, node: ast.expr, depth: int) -> Tree:
        if depth > _MAX_DEPTH:
            raise self._refusal(f"it nests more than {_MAX_DEPTH} operations")
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool) and value < 1e308:
                return float(value)
            case ast.Name() | ast.Attribute() if ast.unparse(node).replace(".", "_").isidentifier():
                if (name := self._written(node)) not in self.names:
                    self.names.append(name)
                return name
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._tree(operand, depth + 1)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                function, operands = _OPERATORS[type(operator)], [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                function, operands = _OPERATORS[type(sign)], [operand]
            case ast.Call(ast.Name() as called, operands, []):
                function = self._function(self._written(called), len(operands))
            case _:
                raise self._refusal(f'"{self._written(node)}" is not arithmetic. Use numbers, names and + - * / **')
        return Call(function, tuple(self._tree(operand, depth + 1) for operand in operands))

    def _function(self, name: str, given: int) -> str:
        if name not in _FUNCTIONS:
            raise self._refusal(f"{name} is not one of {', '.join(_FUNCTIONS)}.{suggestion(name, _FUNCTIONS)}")
        if given != (wanted := _FUNCTIONS[name]):
            raise self._refusal(f"{name} takes {wanted} argument{'s' * (wanted > 1)}, not {given}")
        return name

    def _refusal(self, cause: str) -> InvalidError:
        return InvalidError(f'formula "{self.text}": {cause}')
