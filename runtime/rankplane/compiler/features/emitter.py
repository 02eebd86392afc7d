"""Turns IR nodes into a program's instructions and call-outs, wherever the program runs."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.compiler.features.encoders import Encoding, InputEncoder
from rankplane.compiler.features.ir import Constant, IrNode, Operation, fields_of, in_order, word
from rankplane.contract.base import PROCESSOR_VERSION, digest
from rankplane.contract.errors import RequestError
from rankplane.engine.features.fields import Field, FieldReader, Sources, repacked
from rankplane.engine.features.id_guard import OUTSIDE
from rankplane.engine.features.kinds import Kind
from rankplane.engine.features.text import RowFunction, SideFeature
from rankplane.kernels.assembler import Assembler, Handler, Hole, Value
from rankplane.kernels.codes import Op, Tag
from rankplane.kernels.program import Frame, Program
from rankplane.tables.columns import Array, Columns, ItemReader, Scope

Names = dict[str, list[str]]
"""By source, the fields that a call-out reads. It grows as the program is written."""
Span = tuple[float, float]
"""The least and the most, both included."""

_MATRICES: dict[Kind | None, tuple[str, type]] = {
    Kind.INTEGER: ("words", np.int64),
    Kind.BITS: ("words", np.int64),
    Kind.FLOAT: ("floats", np.float64),
    Kind.FLAG: ("flags", np.bool_),
}
_TYPES: dict[Kind | None, str] = {Kind.INTEGER: "int64", Kind.FLOAT: "float64", None: "number"}
_AS_TEXTS = InputEncoder(Encoding.TEXT, True, None, None, None)


class IdCheck(NamedTuple):
    """Keeps an id that is outside its table, or its input's type, from the model."""

    number: int
    feature: str
    part: str
    columns: tuple[int, int] | None
    """The first, and the one after the last. None for a ragged part."""
    spans: tuple[Span, ...]
    """The ids that the model takes. There is at least one span."""
    takes_nan: bool


class Outputs(NamedTuple):
    matrices: Mapping[str, tuple[type, Sequence[IrNode]]] = {}
    """Each has a dtype and nodes of fixed widths, which lie side by side."""
    columns: Mapping[str, tuple[type | None, IrNode]] = {}
    """Lists or single values. Text comes as bytes."""
    checks: Sequence[IdCheck] = ()
    """With any, there is also the column OUTSIDE."""

    @property
    def nodes(self) -> list[IrNode]:
        return [node for _, nodes in self.matrices.values() for node in nodes] + [n for _, n in self.columns.values()]

    @property
    def types(self) -> dict[str, str]:
        types = {name: f"{np.dtype(dtype)}[{_width(nodes)}]" for name, (dtype, nodes) in self.matrices.items()}
        return (
            types
            | {name: _type_of(node) for name, (_, node) in self.columns.items()}
            | ({OUTSIDE: "int64[1]"} if self.checks else {})
        )


class ItemColumns:
    """Outputs that depend on an item alone, as PrecomputedColumns."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs, self.types = outputs, outputs.types
        described = repr([self.types, [dtype for dtype, _ in outputs.columns.values()], outputs.checks])
        self.fingerprint = digest([PROCESSOR_VERSION, described, *(node.key for node in outputs.nodes)])
        self.fields = sorted({field.name for field in fields_of(outputs.nodes)})

    def compute(self, items: pa.RecordBatch) -> Columns:
        present = dict(zip(items.schema.names, items.columns, strict=True))
        return self._computation.run({}, {"item": present}, items.num_rows)

    @cached_property
    def _computation(self) -> "Computation":
        return Computation(self._outputs, stores_items=False)


Take = Callable[[ItemColumns], Columns]
"""Gives the columns for a run's rows."""


class Computation:
    """Outputs for some rows. What they need of each item is set apart as `operands`, to be stored."""

    def __init__(self, outputs: Outputs, stores_items: bool = True) -> None:
        self.outputs, self._names = outputs, list(outputs.types)
        reached = in_order(outputs.nodes, lambda node: node.scope is not Scope.ITEM)
        stored = [node for node in reached if stores_items and node.scope is Scope.ITEM]
        self.operands: ItemColumns | None
        self.operands, self.locations = item_operands(stored) if stored else (None, {})

    def run(
        self, once: Sources, by_row: Sources, rows: int, take: Take | None = None, items: ItemReader | None = None
    ) -> dict[str, Any]:
        """As a program of its own. Behaviour sequences read `items`."""
        outputs = self.program.evaluate(once, by_row, take, items, np.empty(rows, np.uint8))
        return dict(zip(self._names, outputs, strict=True))

    @cached_property
    def program(self) -> Program:
        code = Assembler()
        return code.returns(list(standing_alone(code).compute(self).values()))


def item_operands(nodes: Sequence[IrNode]) -> tuple[ItemColumns, dict[IrNode, tuple[str, int | None]]]:
    """With each node's column, and its index there. Single values of a type share a matrix: one read an item."""
    matrices: dict[str, tuple[type, list[IrNode]]] = {}
    columns: dict[str, tuple[type | None, IrNode]] = {}
    locations: dict[IrNode, tuple[str, int | None]] = {}
    for node in nodes:
        if node.kind in _MATRICES and not node.listed:
            name, dtype = _MATRICES[node.kind]
            shared = matrices.setdefault(name, (dtype, []))[1]
            locations[node] = name, len(shared)
            shared.append(node)
        else:
            locations[node] = (name := f"operand{len(columns)}"), None
            columns[name] = np.float64 if node.kind is Kind.FLOAT else None, node
    return ItemColumns(Outputs(matrices, columns)), locations


class Origin(NamedTuple):
    """Where a call-out finds fields."""

    sources: Callable[[Names], Callable[..., Sources]]
    arguments: Sequence[Value] = ()


class Rows(NamedTuple):
    """The rows that instructions run on, and where their inputs come from."""

    register: Value
    """It has as many."""
    origin: Callable[[], Origin]
    take: Callable[[ItemColumns], Mapping[str, Value]]
    computed: Callable[[Field], Value | None] = lambda _: None
    """The words of a field that the program itself has made."""


@dataclass
class _Filling:
    reader: FieldReader
    names: Names
    unpacked: Value
    places: dict[Field, int]


class Emitter:
    """Equal nodes share their instructions for as long as those are in scope."""

    def __init__(self, code: Assembler, once: Origin, items: Value) -> None:
        self.code, self._once, self._items = code, once, items
        self._fillings: dict[Hole, _Filling] = {}
        self._rows: Rows | None = None
        self._first = code.entry

    def on(self, rows: Rows) -> "Emitter":
        """Their fields are read at this point of the program."""
        emitter = copy(self)
        emitter._rows, emitter._first = rows, self.code.hole()
        return emitter

    def hoist(self, computation: Computation) -> None:
        """Emits what it needs of the request alone, ahead of a loop."""
        nodes = in_order(computation.outputs.nodes, lambda node: node.scope is not Scope.ITEM)
        self.values([node for node in nodes if node.scope is Scope.REQUEST])

    def compute(self, computation: Computation) -> dict[str, Value]:
        """With one row, until the emitter is `on` some."""
        code, outputs, rows = self.code, computation.outputs, self._rows and self._rows.register
        self.hoist(computation)
        made = {name: code.allocate(rows, dtype, _width(nodes)) for name, (dtype, nodes) in outputs.matrices.items()}
        for name, (_, nodes) in outputs.matrices.items():
            column = 0
            for node in nodes:  # Each is stored as soon as it is ready, so that its memory can be used again.
                code.emit(Op.STORE, rows, [*self.values([node], computation), made[name]], [column, node.width or 1])
                column += node.width or 1
        for name, (own_type, node) in outputs.columns.items():
            value = self._for_python(node, *self.values([node], computation))
            if own_type and not node.listed:
                code.emit(Op.STORE, rows, [value, vector := code.allocate(rows, own_type)], [0, 1])
                made[name] = vector
            else:
                made[name] = code.cast(value, rows, own_type) if own_type else value
        if outputs.checks:
            made[OUTSIDE] = code.allocate(rows, np.int64, 1, fill=0)
        for check in outputs.checks:
            dtype = (outputs.matrices.get(check.part) or outputs.columns[check.part])[0]
            constants = _check_constants(check, np.dtype(dtype).kind == "f")
            code.emit(Op.CHECK_IDS, rows, [made[check.part], made[OUTSIDE]], constants, note=check.feature)
        return made

    def define(self, node: IrNode, value: Value) -> None:
        self.code.known[self._key(node)] = value

    def values(self, nodes: Sequence[IrNode], computation: Computation | None = None) -> list[Value]:
        known, stored = self.code.known, computation.locations if computation else {}
        for node in in_order(nodes, lambda each: each not in stored and self._key(each) not in known):
            if self._key(node) not in known:
                self.define(
                    node, self._stored(node, computation) if computation and node in stored else self._emit(node)
                )
        return [known[self._key(node)] for node in nodes]

    def _key(self, node: IrNode) -> object:
        return node.key, self._rows_of(node)

    def _rows_of(self, node: IrNode) -> Value | None:
        return self._rows.register if self._rows and node.scope is not Scope.REQUEST else None

    def _emit(self, node: IrNode) -> Value:
        code, rows, step = self.code, self._rows_of(node), node.step
        inputs = [code.known[self._key(each)] for each in node.inputs]
        match step:
            case Constant(value=str(text)):
                return code.constant(np.array([self._cells([text]).ctypes.data]))
            case Constant(value=float() | int() as number):
                return code.constant(np.array([number if isinstance(number, float) else word(number)]))
            case Operation(op, constants, on_fault):
                return code.emit(op, rows, inputs, constants, _type_of(node), handler=on_fault and Handler(on_fault))
            case Field():
                return self._field(step, rows)
            case InputEncoder():
                (given,), (cells,) = node.inputs, inputs
                if not isinstance(given.step, Field):
                    cells = code.emit(Op.BOX, rows, inputs, [given.kind is Kind.TEXT], "cell")
                return self._encode(step, cells, rows, _type_of(node))
        assert callable(step)
        arguments = [self._for_python(*each) for each in zip(node.inputs, inputs, strict=True)]
        return self._call(node, step, arguments + [self._items] * isinstance(step, SideFeature))

    def _call(self, node: IrNode, function: Callable[..., Any], arguments: Sequence[Value]) -> Value:
        call_out, rows = RowFunction(function, node.kind, node.listed), self._rows_of(node)
        (result,) = self.code.call(
            type(function).__name__, call_out, arguments, ["bytes" if node.kind is Kind.TEXT else _type_of(node)]
        )
        if node.kind is not Kind.TEXT:
            return result
        cells = self.code.emit(Op.FIELD, rows, [self._unpack(result)], [0, False], "cell")
        return self._encode(replace(_AS_TEXTS, listed=node.listed), cells, rows, _type_of(node))

    def _for_python(self, node: IrNode, value: Value) -> Value:
        is_keys = isinstance(node.step, InputEncoder) and node.step.encoding is Encoding.KEY
        if node.kind is Kind.TEXT or is_keys:
            return self.code.emit(Op.TEXT_BYTES, self._rows_of(node), [value], (), "list<uint8>")
        return value

    def _stored(self, node: IrNode, computation: Computation) -> Value:
        assert self._rows and computation.operands
        if (key := (computation.operands.fingerprint, self._rows.register)) not in self.code.known:
            self.code.known[key] = self._rows.take(computation.operands)
        name, index = computation.locations[node]
        column = self.code.known[key][name]
        if node.kind is Kind.TEXT:
            return self._call(node, list if node.listed else _firsts, [column])
        return self.code.emit(
            Op.LOAD, self._rows.register, [column], [index or 0], _type_of(node), f"column {index or 0} of"
        )

    def _field(self, field: Field, rows: Value | None) -> Value:
        code, hole = self.code, self._first if rows else self.code.entry
        if rows and self._rows and not field.declared and (words := self._rows.computed(field)):
            return code.emit(Op.BOX, rows, [words], [False], "cell", str(field))
        if hole not in self._fillings:
            with code.inside(hole):
                names: Names = {}
                sources, arguments = self._rows.origin() if rows and self._rows else self._once
                reader = FieldReader(sources(names), is_once=not rows)
                (fields,) = code.call("read fields", reader, arguments, ["bytes"])
                self._fillings[hole] = _Filling(reader, names, self._unpack(fields), {})
        filling = self._fillings[hole]
        if field not in filling.places:
            filling.places[field] = filling.reader.add(field)
            if field.name not in filling.names.setdefault(field.source, []):
                filling.names[field.source].append(field.name)
        constants = filling.places[field], not rows
        return code.emit(Op.FIELD, rows, [filling.unpacked], constants, "cell", f"{field} of", Handler(_refuse))

    def _unpack(self, fields: Value) -> Value:
        return self.code.emit(Op.UNPACK, None, [fields], (), "list<cell>", handler=Handler(repacked, [fields], fields))

    def _encode(self, encoder: InputEncoder, cells: Value, rows: Value | None, type_: str) -> Value:
        (constants, defaults), code = encoder.instruction(), self.code
        given = replace(code.constant(self._cells(defaults)), name="its defaults")
        note = encoder.encoding.value if encoder.gives == "values" else encoder.gives
        return code.emit(Op.ENCODE, rows, [cells, given], constants, type_, note, Handler(encoder.refuse))

    def _cells(self, values: Iterable[Any]) -> Array:
        cells = []
        for value in values:
            if isinstance(value, str):
                self.code.keep(text := np.frombuffer(value.encode() + b"\0", np.uint8))
                cells.append((Tag.TEXT, text.ctypes.data, len(text) - 1))
            else:
                cells.append((Tag.FLOAT if isinstance(value, float) else Tag.INTEGER, word(value), 0))
        self.code.keep(array := np.array(cells, np.int64))
        return array


def standing_alone(code: Assembler) -> Emitter:
    """For a program whose inputs are the request's fields, the rows' fields, a Take, an ItemReader and the rows."""
    once, by_row, take, items, rows = code.input(), code.input(), code.input(), code.input(), code.input("uint8")

    def taken(columns: ItemColumns) -> dict[str, Value]:
        values = code.call("item columns", partial(_take, columns), [take], list(columns.types.values()))
        return dict(zip(columns.types, values, strict=True))

    return on_inputs(code, once, by_row, items, rows, taken)


def on_inputs(
    code: Assembler,
    once: Value,
    by_row: Value,
    items: Value,
    rows: Value,
    take: Callable[[ItemColumns], Mapping[str, Value]],
) -> Emitter:
    """For a program that is handed its fields."""
    emitter = Emitter(code, Origin(lambda _: _given, [once]), items)
    return emitter.on(Rows(code.register(rows), lambda: Origin(lambda _: _given, [by_row, rows]), take))


def _given(_: None, __: object, sources: Sources, *___: Array) -> Sources:
    return sources


def _take(columns: ItemColumns, _: Frame, take: Take) -> list[Any]:
    return list(map(take(columns).__getitem__, columns.types))


def _firsts(rows: list[list[str]]) -> list[str]:
    return [first for (first,) in rows]


def _refuse(frame: Frame) -> None:
    raise RequestError(ctypes.string_at(*frame.fault[1:3]).decode())


def _check_constants(check: IdCheck, is_float: bool) -> list[int]:
    """A bad id gives way to the whole number nearest to 0 that the model takes, and if possible not a negative one."""
    nearest = (float(np.trunc(np.clip(0, np.ceil(float(least)), float(most)))) for least, most in check.spans)
    ids = [min(nearest, key=lambda id_: (id_ < 0, abs(id_))), *(end for span in check.spans for end in span)]
    return [
        check.number,
        *(check.columns or (0, 0)),
        check.takes_nan,
        *(word(float(each) if is_float else int(each)) for each in ids),
    ]


def _width(nodes: Sequence[IrNode]) -> int:
    return sum(node.width or 1 for node in nodes)


def _type_of(node: IrNode) -> str:
    element = _TYPES.get(node.kind) or (node.kind or Kind.FLOAT).value
    return f"list<{element}>" if node.listed else element
