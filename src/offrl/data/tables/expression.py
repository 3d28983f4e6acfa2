"""Arithmetic over columns, for rewards and flags. The text is parsed and walked, and never run."""

import ast
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from offrl.runtime.errors import OffrlError, unknown_name

LONGEST = 1000
FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{
        name: (1, getattr(np, name))
        for name in ["abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "sign"]
    },
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "clip": (3, np.clip),
    "where": (3, lambda test, then, otherwise: np.where(test, then, otherwise) + 0 * test),
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
TESTS: dict[type, Callable[..., Any]] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
}
_QUOTED = re.compile(r"`([^`]*)`|\"([^\"]*)\"|'([^']*)'|(\^)")


class Expression:
    """A column's name goes in quotes or backticks unless it is one plain word."""

    def __init__(self, text: str, role: str = "reward", has_pi: bool = False) -> None:
        """With `has_pi`, pi is a column."""
        if len(text) > LONGEST:
            raise OffrlError(f"The {role} has {len(text):,} characters; the limit is {LONGEST:,}.")
        source = _QUOTED.sub(lambda m: "**" if m[4] else repr(m[1] or m[2] or m[3] or ""), text)
        self.columns: list[str] = []
        self.role, self.is_column, self.has_pi = role, False, has_pi
        try:
            tree = ast.parse(source.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._not_arithmetic(text) from None
        try:
            self._compute = self._compiled(tree.body)
        except (RecursionError, OverflowError):  # too deep, or a number that no double holds
            raise self._not_arithmetic(text) from None

    @classmethod
    def of_column(cls, name: str) -> "Expression":
        expression = cls("0")
        expression.columns, expression._compute = [name], lambda columns: columns[name]
        expression.is_column = True
        return expression

    def __call__(self, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        with np.errstate(all="ignore"):  # the caller names the rows that are not finite
            return self._compute(columns)

    def _compiled(self, node: ast.AST) -> Callable[[Mapping[str, np.ndarray]], Any]:
        def applied(function: Callable[..., Any], *operands: ast.AST) -> Any:
            parts = [self._compiled(each) for each in operands]
            return lambda columns: function(*[part(columns) for part in parts])

        match node:
            case ast.Name("pi") if not self.has_pi:
                return lambda columns: np.pi
            case ast.Name(name) | ast.Constant(str(name)):
                self.columns.append(name)
                return lambda columns: columns[name]
            case ast.Constant(int(value) | float(value)):
                number = np.float64(value)
                return lambda columns: number
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return applied(OPERATORS[type(operator)], left, right)
            case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
                return applied(OPERATORS[type(operator)], operand)
            case ast.UnaryOp(ast.Not(), operand):
                return applied(_counted(np.logical_not), operand)
            case ast.Compare(left, [operator], [right]) if type(operator) in TESTS:
                return applied(_counted(TESTS[type(operator)]), left, right)
            case ast.BoolOp(operator, values):
                test = _counted(TESTS[type(operator)])
                return applied(lambda *each: reduce(test, each), *values)
            case ast.Call(ast.Name(name), arguments, []):
                if name not in FUNCTIONS:
                    raise unknown_name(f"function in the {self.role}:", name, FUNCTIONS)
                count, function = FUNCTIONS[name]
                if len(arguments) != count:
                    raise OffrlError(
                        f"In the {self.role}, {name} takes {count}, not {len(arguments)}, values."
                    )
                return applied(function, *arguments)
        raise self._not_arithmetic(ast.unparse(node))

    def _not_arithmetic(self, part: str) -> OffrlError:
        return OffrlError(
            f"The {self.role} is neither a column nor arithmetic over columns, at {part!r}. Put a "
            'name with spaces or signs in quotes, as in -abs("tank level" - 50).'
        )


def _counted(test: Callable[..., Any]) -> Callable[..., Any]:
    """1 or 0, and missing where an operand is."""
    return lambda *operands: np.where(np.isnan(sum(operands)), np.nan, test(*operands))
