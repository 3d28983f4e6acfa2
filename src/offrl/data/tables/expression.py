"""Arithmetic over columns, for rewards and flags. The text is parsed and walked, and never run."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from offrl.data.schema import TRUTHS, UNSEEN, Category, folded
from offrl.data.tables.table import named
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
    """A column's name, or a label, goes in quotes or backticks unless it is one plain word."""

    def __init__(self, text: str, role: str = "reward", names: Sequence[str] = ()) -> None:
        """`names` are the table's columns."""
        if len(text) > LONGEST:
            raise OffrlError(f"The {role} has {len(text):,} characters; the limit is {LONGEST:,}.")
        source = _QUOTED.sub(lambda m: "**" if m[4] else repr(m[1] or m[2] or m[3] or ""), text)
        self.columns: list[str] = []
        self.categories: dict[str, Category] = {}
        """Of those columns, the ones that turned out to hold labels."""
        self.role, self.is_column, self._names = role, False, list(names)
        try:
            tree = ast.parse(source.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._not_arithmetic(text) from None
        try:
            self._compute = self._compiled(tree.body)
        except (RecursionError, OverflowError):  # too deep, or a number that no double holds
            raise self._not_arithmetic(text) from None

    @classmethod
    def of_column(cls, name: str, role: str) -> "Expression":
        expression = cls("0", role)
        expression.columns, expression._compute = [name], partial(expression._numbers, name)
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
            case ast.Name("pi") if not named(self._names, "pi"):
                return lambda columns: np.pi
            case ast.Name(name) | ast.Constant(str(name)):
                self.columns.append(name)
                return partial(self._numbers, name)
            case ast.Constant(int(value) | float(value)):
                number = np.float64(value)
                return lambda columns: number
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return applied(OPERATORS[type(operator)], left, right)
            case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
                return applied(OPERATORS[type(operator)], operand)
            case ast.UnaryOp(ast.Not(), operand):
                return applied(_counted(np.logical_not), operand)
            case ast.Compare(
                left, [ast.In() | ast.NotIn() as operator], [ast.Tuple(some) | ast.List(some)]
            ) if some:
                found = ast.BoolOp(ast.Or(), [ast.Compare(left, [ast.Eq()], [x]) for x in some])
                is_in = isinstance(operator, ast.In)
                return self._compiled(found if is_in else ast.UnaryOp(ast.Not(), found))
            case ast.Compare(
                ast.Name(first) | ast.Constant(str(first)),
                [ast.Eq() | ast.NotEq() as operator],
                [ast.Name(second) | ast.Constant(str(second))],
            ) if "pi" not in (first, second) or named(self._names, "pi"):
                if named(self._names, second) and not named(self._names, first):
                    first, second = second, first
                self.columns += [first, *([second] if named(self._names, second) else ())]
                test = _counted(TESTS[type(operator)])
                return lambda columns: test(
                    columns[first], self._counterpart(first, second, columns)
                )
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

    def _numbers(self, name: str, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        if name in self.categories and self.categories[name].needs_words:
            own = self.categories[name]
            raise OffrlError(
                f"Column {name!r} holds words, such as {own.listed(3)}, and the {self.role} needs "
                f'a number. Compare it with one, as in "`{name}` == {own.labels[0]!r}".'
            )
        return columns[name]

    def _counterpart(self, name: str, other: str, columns: Mapping[str, np.ndarray]) -> Any:
        """What the column `name` is compared with, in its own codes: a label, or another column."""
        own, theirs = self.categories.get(name), self.categories.get(other)
        if own and theirs:
            codes = np.array([*map(own.code_of, theirs.labels), np.nan])
            return codes[np.nan_to_num(columns[other], nan=-1).astype(int)]
        if own and (other not in columns or own.needs_words):
            if own.code_of(other) == UNSEEN:
                raise unknown_name(
                    f"label of {name!r} in the {self.role}:", other, map(str, own.labels[:30])
                )
            return own.code_of(other)
        if theirs and theirs.needs_words:  # the label came first, and is a column's name too
            raise OffrlError(f"In the {self.role}, write the column first: {other!r} == {name!r}.")
        if other not in columns and folded(other) in TRUTHS:
            return float(TRUTHS[folded(other)])
        if other not in columns:
            raise OffrlError(f"There is no column {other!r}, and {name!r} holds no labels.")
        return columns[other]

    def _not_arithmetic(self, part: str) -> OffrlError:
        return OffrlError(
            f"The {self.role} is neither a column nor arithmetic over columns, at {part!r}. Put a "
            'name with spaces or signs in quotes, as in -abs("tank level" - 50).'
        )


def _counted(test: Callable[..., Any]) -> Callable[..., Any]:
    """1 or 0, and missing where an operand is."""
    return lambda *operands: np.where(np.isnan(sum(operands)), np.nan, test(*operands))
