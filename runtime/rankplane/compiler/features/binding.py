"""Finds what a feature's inputs name, and refuses what cannot work with their types."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from rankplane.columns import Scope
from rankplane.compiler.features.arithmetic import Multiply
from rankplane.compiler.features.assembler import in_python
from rankplane.compiler.features.file import FILE_NAME, FeatureFile
from rankplane.compiler.features.operators import BaseFeature, Feature
from rankplane.compiler.features.terms import Term, constant, fields_of, run_inputs
from rankplane.contract.errors import InvalidError, suggestion
from rankplane.engine.features.fields import Field
from rankplane.engine.features.kinds import Kind, ValueType, coerce, type_of_arrow, type_of_value
from rankplane.engine.features.reading import Absent, Role, Use, encode
from rankplane.kernels.codes import Op


class Source(NamedTuple):
    """Where fields come from: `request`, `candidate`, `item` or a node."""

    scope: Scope
    schema: pa.Schema | None = None
    """None when the types arrive with the values."""
    typed: bool = True
    """False when every value is text, as in Redis, so that a field needs a declaration."""
    title: str = ""
    """What messages call it, if not by its name."""
    advice: str = ""
    """Ends the message about a field that it lacks, when no name is close."""


def refusal(feature: BaseFeature, cause: str) -> InvalidError:
    return InvalidError(f'{FILE_NAME}: feature "{feature.name}" {cause}')


class Binding:
    """The inputs of one feature."""

    def __init__(
        self, file: FeatureFile, feature: Feature, sources: Mapping[str, Source], lowered: Mapping[str, Term]
    ) -> None:
        self._file, self._feature, self._sources, self._lowered = file, feature, sources, lowered
        self.features: list[str] = []
        """The other features that it has used."""
        self.absences: list[Term] = []
        """A flag for each use that can fall back on a default."""

    def term(self, name: str) -> Term:
        return self._lowered[name] if self._file.is_feature(name, self._feature) else self._field(name)

    def use(
        self, name: str, role: Role, listed: bool = False, *, own_default: bool = True, last_resort: Any = None
    ) -> Term:
        """The first default there is applies: the field's, the feature's own, `last_resort` and the type's blank."""
        term = self.term(name)
        if term.is_whole and role.takes_first:
            term = self._as_integer(term)
        is_field = isinstance(term.step, Field)
        length = term.width or 0 if is_field and term.listed else 0
        given = ValueType(term.kind, term.listed, length=length) if term.kind else None
        if given and (cause := role.mismatch(given, listed)):
            raise refusal(self._feature, f"reads {name}, which {cause}.{_way_out(role, given)}")
        declared = self._file.fields.get(name) if is_field else None
        default = coerce(declared.default, declared.value_type) if declared else None
        if default is None and own_default:
            default = self._feature.default
        encoded = last_resort if default is None else self._encoded(default, role, listed)
        if length and isinstance(encoded, list) and len(encoded) != length:
            raise refusal(self._feature, f"has a default of {len(encoded)} values, and {name} is {given}.")
        # A type that arrives with the value is checked on each run, and a mistake is then the field's.
        use = Use(role, listed, given, encoded, fields_of([term])[0] if is_field or not given else None)
        if is_field or term.may_be_nan:
            self.absences.append(_absence(term, use))
        if not is_field:
            self.features.append(name)
            if role is Role.PASSED and listed == term.listed and (encoded is None or term.kind is Kind.INTEGER):
                return term
        kind = role.result(term.kind)
        if role is Role.PASSED and kind and default is not None and type_of_value(default).kind is Kind.FLOAT:
            kind = Kind.FLOAT
        if term.in_kernel and term.kind and listed == term.listed and role in (Role.BITS, Role.NUMBER, Role.PASSED):
            return _used_in_kernel(term, use, kind)
        return Term(use, read_by_python(term), kind, listed=listed, width=term.width if term.listed else None)

    def number(self, name: str, nan_if_missing: bool) -> Term:
        if nan_if_missing:
            return self.use(name, Role.NUMBER, own_default=False, last_resort=math.nan)
        return self.use(name, Role.NUMBER)

    def matched(self, name: str, listed: bool, blank: int | None) -> Term:
        return self.use(name, Role.MATCH, listed, own_default=not listed, last_resort=blank)

    def product(self, left: str, right: str, multiply: Multiply) -> Term:
        first, second = self.term(left), self.term(right)
        for name, term in ((left, first), (right, second)):
            if not (term.listed and term.width):
                declaration = f"`fields: {{{name}: {{type: vector<768>}}}}`"
                way_out = "Give it a maxLength" if name in self._lowered else f"Declare its length, as in {declaration}"
                raise refusal(self._feature, f"reads {name} as a vector, and it has no fixed length. {way_out}.")
        if first.width != second.width:
            raise refusal(self._feature, f"multiplies {left}, of {first.width} values, by {right}, of {second.width}.")
        return multiply(self.use(left, Role.NUMBER, listed=True), self.use(right, Role.NUMBER, listed=True))

    def _as_integer(self, whole: Term) -> Term:
        """A missing hour must not hash as midnight."""
        self.absences.append(whole.then(Op.IS_NAN, Kind.FLAG))
        default = self._feature.default
        filled = whole.then(Op.FILL_NAN, Kind.FLOAT, constant(float(default) if type(default) is int else -1.0))
        return filled.then(Op.TO_INTEGER, Kind.INTEGER)

    def _encoded(self, default: Any, role: Role, listed: bool) -> Any:
        for each in default if isinstance(default, list) else [default]:
            if isinstance(each, int) and not -(1 << 63) <= each < 1 << 63:
                raise refusal(self._feature, "has a default that does not fit in 64 bits.")
            if each != each and role is Role.NUMBER:
                raise refusal(self._feature, "has the default NaN, which only identity, stack and lookup take.")
        try:
            if isinstance(default, list) and listed:
                return [encode(role, each) for each in default]
            if isinstance(default, list) and role.takes_first:
                return encode(role, default[0]) if default else None
            return encode(role, default)
        except (KeyError, TypeError, ValueError):
            cause = role.mismatch(type_of_value(default), listed) or "does not suit its input"
            raise refusal(self._feature, f"has a default that {cause}.") from None

    def _field(self, name: str) -> Term:
        source_name, _, column = name.partition(".")
        source = self._sources.get(source_name)
        if source is None and source_name == "item":
            raise refusal(self._feature, f"reads {name}, and there is no item table.")
        if source is None:
            hint = suggestion(source_name, self._sources)
            raise refusal(self._feature, f'reads {name}, but there is no node "{source_name}".{hint}')
        declared = self._file.fields[name].value_type if name in self._file.fields else None
        if not source.typed and declared is None:
            raise refusal(
                self._feature,
                f"reads {name}, which is stored as text with no type. "
                f"Declare one, as in `fields: {{{name}: {{type: int64}}}}`.",
            )
        stored = None if source.schema is None else self._stored_type(name, source.schema, source)
        if stored and declared and not _converts(stored, declared):
            cause = f"reads {name}, which is {stored} and cannot become its declared type, {declared}."
            raise refusal(self._feature, cause)
        return field_term(Field(source_name, column, declared), declared or stored, source.scope)

    def _stored_type(self, name: str, schema: pa.Schema, source: Source) -> ValueType | None:
        prefix, _, column = name.partition(".")
        if column not in schema.names:
            title = source.title or ("the snapshot" if prefix == "item" else f'node "{prefix}"')
            hint = suggestion(column, schema.names).replace("mean ", f"mean {prefix}.", 1) or source.advice
            raise refusal(self._feature, f"reads {name}, which {title} lacks.{hint}")
        arrow = schema.field(column).type
        stored = type_of_arrow(arrow)
        if stored is None and not pa.types.is_null(getattr(arrow, "value_type", arrow)):
            raise refusal(self._feature, f"reads {name}, whose type {arrow} no operator takes.")
        return stored


def field_term(field: Field, type_: ValueType | None, scope: Scope) -> Term:
    if type_ is None:
        return Term(field, [], None, listed=False, scope=scope)
    return Term(field, [], type_.kind, listed=type_.listed, width=type_.length or None, scope=scope)


def read_by_python(term: Term) -> list[Term]:
    return [in_python(term)] if term.scope is Scope.REQUEST else [in_python(term), run_inputs(term.scope)]


def _absence(term: Term, use: Use) -> Term:
    if term.in_kernel:
        return term.then(Op.IS_NAN, Kind.FLAG)
    return Term(Absent(use), read_by_python(term), Kind.FLAG, listed=False)


def _used_in_kernel(term: Term, use: Use, kind: Kind | None) -> Term:
    """Another feature's numbers are never null and their type is known, so only NaN is left to deal with."""
    if use.role is Role.BITS:
        return term.then(Op.TO_INTEGER, kind)
    filled = term if term.kind is Kind.INTEGER else term.then(Op.FILL_NAN, kind, constant(float(use.element)))
    return filled.then(Op.TO_FLOAT, kind) if use.role is Role.NUMBER else filled


def _converts(stored: ValueType, declared: ValueType) -> bool:
    if stored.kind is Kind.TEXT:
        return not stored.listed or declared.listed or declared.kind is Kind.MAP
    if Kind.MAP in (stored.kind, declared.kind):
        return stored.kind is declared.kind
    return stored.listed <= declared.listed and (stored.kind, declared.kind) != (Kind.FLOAT, Kind.TEXT)


def _way_out(role: Role, given: ValueType) -> str:
    if role is Role.MATCH:
        return " Look for a value in a list with `in`." if given.listed else ""
    if role.accepts(given.kind):
        return " Give the feature a maxLength, if its operator takes one."
    if given.kind is Kind.FLOAT and role.takes_first:
        return " Bucketize it first, or declare it as int64 under `fields` if it holds whole numbers."
    if given.kind is Kind.TEXT and role.accepts(Kind.FLOAT):
        return " Hash it, or declare its type under `fields` if it holds numbers."
    return " Declare its type under `fields`." if given.kind is Kind.TEXT else ""
