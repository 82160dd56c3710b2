"""Selections of rows, written like ``mag_i < 22.5 and 0.2 <= redshift < 0.4``.

The text is parsed into a syntax tree, whose few permitted nodes are interpreted here as array
operations. It is never run as code.
"""

import ast
import difflib
import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, Self

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog
from addgals_gpu.errors import InputError

_MAX_LENGTH, _MAX_DEPTH = 10_000, 100
_EXAMPLE = "mag_r < -20 and 0.2 <= redshift < 0.4"
_SPELLINGS = {"&&": " and ", "&": " and ", "||": " or ", "|": " or ", "~": " not ", "!": " not "}
_SPELLINGS |= {"=": "==", "≤": "<=", "≥": ">=", "≠": "!=", "−": "-", "^": "**"}
_SPELLINGS |= {word: word for word in ("and", "or", "not", "in")} | {
    "true": "True",
    "false": "False",
}
_TOKEN = re.compile(r"`[^`]+`|[<>=!]=|&&|\|\||\w+|\S")

_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
}
_COMPARISONS: dict[type, Any] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_FUNCTIONS: dict[str, Any] = {"abs": np.abs, "sqrt": np.sqrt, "log10": np.log10}

type _GetColumn = Callable[[str], HostArray | None]
type _Truth = tuple[Any, Any]  # the masks of true and of false rows; a NaN is in neither


def _parse_tree(text: str) -> ast.expr:
    """Return the syntax tree of `text`, in which a name in backticks is a string constant."""

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        if token in ("#", "'", '"'):
            raise InputError(f"the character {token} is not allowed; put odd names in `backticks`")
        return (
            repr(token[1:-1])
            if token[:-1].startswith("`")
            else _SPELLINGS.get(token.lower(), token)
        )

    if len(text) > _MAX_LENGTH:
        raise InputError(f"it has {len(text):,} characters; the limit is {_MAX_LENGTH:,}")
    source = " ".join(_TOKEN.sub(translate_token, text).split())
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"the syntax is invalid; an example is {_EXAMPLE}") from error
    level: list[ast.AST] = [tree]
    for _ in range(_MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise InputError(f"it is nested more than {_MAX_DEPTH} levels deep")
    return tree


def _evaluate_column(node: ast.expr, get_column: _GetColumn) -> HostArray | None:
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return get_column(name)
    raise InputError(
        f"{ast.unparse(node)} is not a number, a column, arithmetic or a call of "
        + ", ".join(_FUNCTIONS)
    )


def _evaluate_operand(node: ast.expr, get_column: _GetColumn) -> Any:
    """Return a value for arithmetic, in which flags and unsigned integers are signed."""
    value = _evaluate_number(node, get_column)
    return (
        value.astype(np.int64)
        if isinstance(value, np.ndarray) and value.dtype.kind in "bu"
        else value
    )


def _evaluate_number(node: ast.expr, get_column: _GetColumn) -> Any:
    """Return a column or a Python number, which is compared in the precision of a column."""
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return value + 0 if value < 2**63 else float(str(value))
        case ast.Name(id="inf"):
            return math.inf
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            operand = _evaluate_operand(node.operand, get_column)
            return -operand if isinstance(node.op, ast.USub) else operand
        case ast.BinOp(op=operator) if type(operator) in _ARITHMETIC:
            function, arguments = _ARITHMETIC[type(operator)], [node.left, node.right]
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            function, arguments = _FUNCTIONS[name], [argument]
        case ast.Subscript(slice=ast.Constant(value=int(index))):
            if (column := _evaluate_column(node.value, get_column)) is None:
                return math.nan
            if column.ndim != 2 or index >= column.shape[1]:
                raise InputError(f"{ast.unparse(node.value)} has no component {index}")
            return column[:, index + 0]
        case _:
            if (column := _evaluate_column(node, get_column)) is None:
                return math.nan
            if column.ndim != 1:
                name = ast.unparse(node)
                raise InputError(f"{name} has several components; name one, such as {name}[0]")
            return column
    operands = [_evaluate_operand(argument, get_column) for argument in arguments]
    if any(isinstance(operand, np.ndarray) for operand in operands):
        return function(*operands)
    return float(function(*map(float, operands)))


def _combine_all(truths: Iterable[_Truth]) -> _Truth:
    return reduce(lambda a, b: (a[0] & b[0], a[1] | b[1]), truths)


def _evaluate_condition(node: ast.expr, get_column: _GetColumn) -> _Truth:
    match node:
        case ast.BoolOp(op=ast.And()):
            return _combine_all(_evaluate_condition(value, get_column) for value in node.values)
        case ast.BoolOp():
            return _combine_all(_evaluate_condition(v, get_column)[::-1] for v in node.values)[::-1]
        case ast.UnaryOp(op=ast.Not()):
            return _evaluate_condition(node.operand, get_column)[::-1]
        case ast.Compare(
            ops=[ast.In() | ast.NotIn() as operator],
            comparators=[ast.Tuple(elts=[_, *_] as items) | ast.List(elts=[_, *_] as items)],
        ):
            tests = [ast.Compare(node.left, [ast.NotEq()], [item]) for item in items]
            is_absent = _combine_all(_evaluate_condition(test, get_column) for test in tests)
            return is_absent[::-1] if isinstance(operator, ast.In) else is_absent
        case ast.Compare() if all(type(operator) in _COMPARISONS for operator in node.ops):
            values = [_evaluate_number(item, get_column) for item in (node.left, *node.comparators)]
            truths = []
            for comparison, (left, right) in zip(node.ops, pairwise(values), strict=True):
                is_true = _COMPARISONS[type(comparison)](left, right)
                is_known = ~(np.isnan(left) | np.isnan(right))
                truths.append((is_true & is_known, ~is_true & is_known))
            return _combine_all(truths)
        case ast.Name() | ast.Constant(value=str()):
            flags = _evaluate_number(node, get_column)
            if np.all((flags == 0) | (flags == 1) | np.isnan(flags)):
                return np.equal(flags, 1), np.equal(flags, 0)
    raise InputError(f"{ast.unparse(node)} is not a condition; an example is {_EXAMPLE}")


def find_column_name(catalog: Catalog, name: str) -> str | None:
    """Return the column of `catalog` called `name`, or else the only one in another letter case."""
    matches = (
        [name] if name in catalog.columns else [n for n in catalog if n.lower() == name.lower()]
    )
    return matches[0] if len(matches) == 1 else None


def format_missing_column(source: str, name: str, columns: Collection[str]) -> str:
    """Return the message that `source` lacks the column `name`, with similar `columns` or all."""
    similar = " or ".join(difflib.get_close_matches(name.lower(), columns))
    suggestion = f"did you mean {similar}?" if similar else f"it has {', '.join(columns)}"
    return f"{source} has no column {name}; {suggestion}"


def _require_numeric_column(catalog: Catalog, name: str) -> HostArray:
    if (match := find_column_name(catalog, name)) is None:
        raise InputError(format_missing_column(catalog.source, name, catalog.columns))
    if catalog[match].dtype.kind not in "fiub":
        raise InputError(f"the column {match} of {catalog.source} must contain numbers")
    return catalog[match]


@dataclass(frozen=True)
class Expression:
    """A parsed condition or number. `names` are the columns that it uses."""

    text: str
    tree: ast.expr
    names: frozenset[str]

    @classmethod
    def parse(cls, text: str, *, is_condition: bool = True) -> list[Self]:
        """Return the terms of `text` that ``and`` joins, or the numbers that commas separate."""
        if not isinstance(text, str):
            raise InputError(f"an expression must be text such as {_EXAMPLE!r}, not {text!r}")
        try:
            nodes = [_parse_tree(text)]
            if not is_condition and isinstance(nodes[0], ast.Tuple):
                nodes = nodes[0].elts
            while is_condition and any(map(_list_conjuncts, nodes)):
                nodes = [term for node in nodes for term in _list_conjuncts(node) or [node]]
            return [cls._from_tree(node, is_condition) for node in nodes]
        except InputError as error:
            raise InputError(f"in the expression {text[:200]!r}, {error}") from error

    @classmethod
    def _from_tree(cls, tree: ast.expr, is_condition: bool) -> Self:
        """Validate `tree` by evaluating it with a NaN for each column."""
        names: set[str] = set()
        with np.errstate(all="ignore"):
            (_evaluate_condition if is_condition else _evaluate_number)(tree, names.add)
        if not names:
            raise InputError(f"{ast.unparse(tree)} uses no column")
        return cls(ast.unparse(tree).replace("'", "`"), tree, frozenset(names))

    def _evaluate(self, function: Callable[..., Any], catalog: Catalog) -> Any:
        try:
            with np.errstate(all="ignore"):
                return function(self.tree, lambda name: _require_numeric_column(catalog, name))
        except (InputError, OverflowError) as error:
            raise InputError(f"in the expression {self.text!r}, {error}") from error

    def compute_mask(self, catalog: Catalog) -> HostArray:
        """Return which rows of `catalog` meet the condition. A test of a NaN is never met."""
        return self._evaluate(_evaluate_condition, catalog)[0]

    def compute_values(self, catalog: Catalog) -> HostArray:
        """Return the number for each row of `catalog`."""
        return self._evaluate(_evaluate_number, catalog)

    def uses_only(self, names: Iterable[str]) -> bool:
        """Return whether its columns, in lower case, are all among `names`."""
        return {name.lower() for name in self.names} <= {*names}

    def get_bounds(self, name: str) -> tuple[float | None, float | None]:
        """Return the bounds that a condition like ``a < name < b`` sets on the column `name`."""
        bounds: list[float | None] = [None, None]
        if isinstance(tree := self.tree, ast.Compare) and self.uses_only([name]):
            for operator, nodes in zip(
                tree.ops, pairwise([tree.left, *tree.comparators]), strict=True
            ):
                if isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                    lower, upper = nodes if isinstance(operator, ast.Lt | ast.LtE) else nodes[::-1]
                    for index, (column, bound) in enumerate([(upper, lower), (lower, upper)]):
                        value = _evaluate_number(bound, lambda _: None)
                        if isinstance(column, ast.Name) and math.isfinite(value):
                            bounds[index] = value
        return bounds[0], bounds[1]


def _list_conjuncts(node: ast.expr) -> list[ast.expr]:
    return node.values if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) else []


def parse_conditions(texts: str | Iterable[str | Expression] | None) -> list[Expression]:
    """Return the terms of one or more conditions, all of which a selected row must meet."""
    items: Any = [texts] if isinstance(texts, str) or not np.iterable(texts) else texts
    return [
        term
        for item in (() if texts is None else items)
        for term in ([item] if isinstance(item, Expression) else Expression.parse(item))
    ]
