"""Lowers formulas to terms. Every operator on floats is written as one, as are calibration and a scene's score."""

from collections.abc import Mapping

from rankplane.compiler.features.terms import Term, constant
from rankplane.contract.formula import Call, Formula, Tree
from rankplane.engine.features.kinds import Kind
from rankplane.kernels.codes import Op

_OPS = {
    "+": Op.ADD,
    "-": Op.SUBTRACT,
    "*": Op.MULTIPLY,
    "/": Op.DIVIDE,
    "pow": Op.POWER,
    "min": Op.MIN,
    "max": Op.MAX,
    "negate": Op.NEGATE,
    "abs": Op.ABS,
    "exp": Op.EXP,
    "log": Op.LOG,
    "log1p": Op.LOG1P,
    "sqrt": Op.SQRT,
}


def calculated(text: str, **values: Term | float) -> Term:
    """One of our own formulas. A list must be the first operand of whatever is done to it."""
    return lower_formula(Formula(text).tree, values)


def lower_formula(tree: Tree, values: Mapping[str, Term | float]) -> Term:
    """The terms among `values` hold floats."""
    if not isinstance(tree, Call):
        value = values[tree] if isinstance(tree, str) else tree
        return value if isinstance(value, Term) else constant(float(value))
    if tree.function == "negate" and isinstance(tree.arguments[0], float):
        return constant(-tree.arguments[0])
    first, *rest = (lower_formula(argument, values) for argument in tree.arguments)
    if tree.function == "clip":
        return first.then(Op.MAX, Kind.FLOAT, rest[0]).then(Op.MIN, Kind.FLOAT, rest[1])
    if tree.function == "pow":
        return _power(first, rest[0])
    return first.then(_OPS[tree.function], Kind.FLOAT, *rest)


def _power(base: Term, exponent: Term) -> Term:
    """These three are defined as numpy defines them, which can differ from pow in the last place."""
    if exponent == constant(2.0):
        return base.then(Op.MULTIPLY, Kind.FLOAT, base)
    if exponent == constant(0.5):
        return base.then(Op.SQRT, Kind.FLOAT)
    if exponent == constant(-1.0):
        return constant(1.0).then(Op.DIVIDE, Kind.FLOAT, base)
    return base.then(Op.POWER, Kind.FLOAT, exponent)


def in_float32(term: Term) -> Term:
    return term.then(Op.ROUND_TO_FLOAT32, Kind.FLOAT)
