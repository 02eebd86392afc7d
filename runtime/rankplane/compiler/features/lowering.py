"""Says what each operator is made of: it turns a feature into terms, choosing steps by the scopes of its inputs."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np

from rankplane.columns import Scope
from rankplane.compiler.features import hashing, lists, numeric, operators
from rankplane.compiler.features.binding import Binding, Source, refusal
from rankplane.compiler.features.file import FeatureFile
from rankplane.compiler.features.program import Operands
from rankplane.compiler.features.sequences import FindItems, SideFeature
from rankplane.compiler.features.terms import Step, Term, combine, joint_scope, run_inputs
from rankplane.engine.features.kinds import Kind
from rankplane.engine.features.reading import Role, encode

# No text has this fingerprint in practice, so a missing key is found in no map.
_NO_KEY = 0


class Lowering:
    """`terms` has a term for each feature lowered so far, and `absences` what makes it fall back on a default."""

    def __init__(
        self,
        file: FeatureFile,
        sources: Mapping[str, Source],
        widths: Mapping[str, int] | None = None,
        catalogue: Source | None = None,
    ) -> None:
        """`widths` are those of the model's inputs. Sequences read `catalogue`, if that is not the `item` source."""
        self._file, self._sources, self._widths = file, sources, widths or {}
        self._catalogue = catalogue or sources.get("item")
        self.terms: dict[str, Term] = {}
        self.absences: dict[str, list[Term]] = {}
        self.stacks: dict[str, list[tuple[str, Term]]] = {}

    def add(self, names: Iterable[str]) -> None:
        for feature in self._file.needed(names):
            if feature.name not in self.terms:
                inputs = self._bind(feature)
                self.terms[feature.name] = self._lower(feature, inputs)
                inherited = [self.absences[name] for name in inputs.features]
                self.absences[feature.name] = list(dict.fromkeys(chain(inputs.absences, *inherited)))

    def _bind(self, feature: operators.Feature) -> Binding:
        return Binding(self._file, feature, self._sources, self.terms)

    def _lower(self, feature: operators.Feature, inputs: Binding) -> Term:
        first = feature.reads[0]
        match feature:
            case operators.Identity():
                return _fit(inputs.use(first, Role.PASSED, self._passes_list(feature, inputs)), feature)
            case operators.Hash():
                bits = inputs.use(first, Role.DIGEST, feature.listed)
                if feature.seed is not None:
                    bits = _seeded(bits, feature.seed)
                return _fit(bits.then(hashing.Bucket(feature.buckets), Kind.INTEGER), feature)
            case operators.Cross():
                return _cross(feature, inputs)
            case operators.Vocabulary():
                known = hashing.Vocabulary(tuple(encode(Role.DIGEST, v) for v in feature.values), feature.buckets)
                return _fit(inputs.use(first, Role.DIGEST, feature.listed).then(known, Kind.INTEGER), feature)
            case operators.Bucketize() | operators.LogInt() | operators.Log() | operators.Normalise():
                return _fit(inputs.use(first, Role.NUMBER, feature.listed).then(*_on_numbers(feature)), feature)
            case operators.Rate():
                return combine(numeric.Rate(feature.prior, feature.weight), _numbers(feature, inputs), Kind.FLOAT)
            case operators.Expression():
                step = numeric.Expression(feature.parsed.text, feature.parsed)
                return combine(step, _numbers(feature, inputs), Kind.FLOAT)
            case operators.Lookup():
                return _lookup(feature, inputs)
            case operators.Overlap():
                return _overlap(*(inputs.use(name, Role.BITS, listed=True) for name in feature.reads))
            case operators.Tokenise():
                split = lists.Tokenise(feature.separator, feature.lowercase)
                return Term(split, [inputs.use(first, Role.TEXT, listed=True)], Kind.TEXT, listed=True)
            case operators.Keys():
                return Term(lists.Keys(digested=False), [_heaviest(first, inputs)], Kind.TEXT, listed=True)
            case operators.Weights():
                return _fit(Term(lists.Weights(), [_heaviest(first, inputs)], Kind.FLOAT, listed=True), feature)
            case operators.ItemSequence():
                return self._sequence(feature, inputs)
            case operators.RaggedSide():
                return inputs.use(first, Role.PASSED, listed=True)
            case operators.Stack():
                return self._stack(feature, inputs)

    def _passes_list(self, feature: operators.Identity, inputs: Binding) -> bool:
        term = inputs.term(feature.reads[0])
        return feature.listed or term.listed or (term.kind is None and self._widths.get(feature.name, 1) > 1)

    def _sequence(self, feature: operators.ItemSequence, inputs: Binding) -> Term:
        ids_name, side_name = feature.reads
        for name in self._file.fields_read([side_name]) if side_name in self._file.by_name else [side_name]:
            if not name.startswith("item."):
                raise refusal(feature, f"needs a feature of the item alone as its second input, and that reads {name}.")
        if self._catalogue is None:
            raise refusal(feature, "is a sequence, which reads the item table, and none was given.")
        ids = inputs.use(ids_name, Role.KEY, listed=True)
        if ids.scope is Scope.ITEM:
            raise refusal(
                feature, f"takes its ids from {ids_name}, and an item's features cannot depend on other items."
            )
        if feature.max_length:
            ids = Term(lists.Cut(feature.max_length), [ids], ids.kind)
        on_items = Lowering(self._file, {"item": self._catalogue})
        on_items.add([side_name])
        side = on_items._bind(feature).use(side_name, Role.PASSED, own_default=False)
        derivation = Operands([side])
        step = SideFeature(derivation.fingerprint, feature.pad, side.kind, derivation, derivation.locate(side))
        run = run_inputs(ids.scope)
        return _fit(Term(step, [Term(FindItems(), [ids, run], Kind.INTEGER), run], side.kind), feature)

    def _stack(self, feature: operators.Stack, inputs: Binding) -> Term:
        parts = []
        for name, offset in zip(feature.reads, feature.offsets or [0] * len(feature.reads), strict=True):
            if inputs.term(name).width is None:
                raise refusal(feature, f"stacks {name}, a list of no fixed length. Pass it through a maxLength first.")
            inner = self.stacks.get(name) if feature.default is None else None
            # Offsets are for ids. As NaN, a missing one would lose its offset and land among another input's rows.
            is_id = feature.offsets is not None and inputs.term(name).kind is None and not inputs.term(name).listed
            used = inputs.use(name, Role.PASSED, inputs.term(name).listed, last_resort=0 if is_id else None)
            for label, term in inner or [(name, used)]:
                parts.append((label, term.then(numeric.Shift(offset), term.kind) if offset else term))
        self.stacks[feature.name] = parts
        terms = [term for _, term in parts]
        kinds, widths = {term.kind for term in terms}, tuple(term.width or 1 for term in terms)
        kind = Kind.FLOAT if Kind.FLOAT in kinds else None if None in kinds else Kind.INTEGER
        return combine(lists.Stack(widths), terms, kind, listed=True, width=sum(widths))


def _fit(term: Term, feature: operators.ListFeature) -> Term:
    if feature.max_length is None:
        return term
    if feature.ragged:
        return Term(lists.Cut(feature.max_length), [term], term.kind)
    if term.kind is Kind.INTEGER and isinstance(feature.pad, float):
        raise refusal(feature, f"gives integers, so its pad cannot be {feature.pad}.")
    return Term(lists.Pad(feature.max_length, feature.pad), [term], term.kind, listed=True, width=feature.max_length)


def _cross(feature: operators.Cross, inputs: Binding) -> Term:
    def may_be_list(term: Term) -> bool:
        return feature.listed and (term.listed or term.kind is None)

    def read(name: str) -> Term:
        bits = inputs.use(name, Role.BITS, may_be_list(inputs.term(name)))
        if bits.listed and bits.scope is Scope.REQUEST and feature.max_length:
            # The rest can be in no pair that is kept, and would be repeated for every candidate.
            return Term(lists.Cut(feature.max_length), [bits], Kind.BITS)
        return bits

    first, *rest = map(read, feature.reads)
    joined = _seeded(first, hashing.CROSS_SEED if feature.seed is None else feature.seed)
    for bits in rest:
        limit = (feature.max_length or 1) if joined.listed or bits.listed else 1
        joined = combine(hashing.Join(limit), [joined, bits.then(hashing.Premix(), Kind.BITS)], Kind.BITS)
    ids = joined.then(hashing.Bucket(feature.buckets), Kind.INTEGER)
    if feature.ragged and not ids.listed:
        ids = Term(lists.Pad(1, 0), [ids], Kind.INTEGER, listed=True)
    return _fit(ids, feature)


def _lookup(feature: operators.Lookup, inputs: Binding) -> Term:
    entries = inputs.use(feature.reads[0], Role.MAP, own_default=False)
    key = inputs.use(feature.reads[1], Role.DIGEST, own_default=False, last_resort=_NO_KEY)
    keys = Term(lists.Keys(digested=True), [entries], Kind.BITS, listed=True)
    weights = Term(lists.Weights(), [entries], Kind.FLOAT, listed=True)
    if entries.scope is Scope.REQUEST and key.scope is not Scope.REQUEST:
        table = Term(lists.SortedEntries(), [keys, weights], None)
        return Term(lists.RequestLookup(feature.default), [table, key], Kind.FLOAT, listed=False)
    return combine(lists.Lookup(feature.default), [keys, weights, key], Kind.FLOAT, listed=False)


def _numbers(feature: operators.Feature, inputs: Binding) -> list[Term]:
    return [inputs.use(name, Role.NUMBER) for name in feature.reads]


def _heaviest(name: str, inputs: Binding) -> Term:
    return inputs.use(name, Role.MAP).then(lists.Heaviest(), Kind.MAP)


def _seeded(bits: Term, seed: int) -> Term:
    return bits.then(hashing.Premix(), Kind.BITS).then(hashing.Seeded(seed), Kind.BITS)


def _on_numbers(
    feature: operators.Bucketize | operators.LogInt | operators.Log | operators.Normalise,
) -> tuple[Step, Kind]:
    match feature:
        case operators.Bucketize():
            with np.errstate(over="ignore"):
                return numeric.Bucketize(tuple(np.array(feature.boundaries, np.float32).tolist())), Kind.INTEGER
        case operators.LogInt():
            return numeric.LogInt(feature.scale, feature.max), Kind.INTEGER
        case operators.Log():
            return numeric.Log(feature.offset), Kind.FLOAT
        case operators.Normalise(min=float(low), max=float(high)):
            return numeric.Normalise(low, high - low, *(feature.clip or (0.0, 1.0))), Kind.FLOAT
    assert feature.mean is not None and feature.std is not None
    return numeric.Normalise(feature.mean, feature.std, *(feature.clip or (-math.inf, math.inf))), Kind.FLOAT


def _overlap(wanted: Term, offered: Term) -> Term:
    once = [term for term in (wanted, offered) if term.scope is Scope.REQUEST]
    if len(once) == 1:
        other = offered if once[0] is wanted else wanted
        inputs = [once[0].then(lists.SortedSet(), None), other]
        common = Term(lists.RequestCountCommon(), inputs, Kind.INTEGER, listed=False)
    else:
        common = Term(lists.CountCommon(), [wanted, offered], Kind.INTEGER, listed=False)
    whole = Term(lists.CountDistinct(), [wanted], Kind.INTEGER, listed=False)
    return Term(lists.Share(), [common, whole], Kind.FLOAT, scope=joint_scope([wanted, offered]))
