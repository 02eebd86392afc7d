"""What `bundle build` points out in a feature file that is valid, and could be stricter."""

from collections.abc import Iterator, Sequence

from rankplane.columns import ModelInput
from rankplane.compiler.features import operators
from rankplane.compiler.features.blocks import input_widths
from rankplane.compiler.features.file import FeatureFile
from rankplane.engine.features.kinds import Kind


def vector_advice(file: FeatureFile, inputs: Sequence[ModelInput]) -> Iterator[str]:
    """For each list of floats that reaches the model as it is, and so is cut or filled to fit."""
    widths = input_widths(inputs)
    for feature in file.needed(each.name for each in inputs if each.dtype.kind == "f"):
        if not isinstance(feature, operators.Identity) or feature.ragged:
            continue
        (field,), length = feature.reads, feature.max_length or widths.get(feature.name, 1)
        declared = file.fields[field].value_type if field in file.fields else None
        is_loose = declared is None or (declared.kind is Kind.FLOAT and declared.listed and not declared.length)
        if length > 1 and is_loose and not file.is_feature(field, feature):
            yield (
                f"{field} is cut or filled to {length} values. If it is an embedding, declare "
                f"`fields: {{{field}: {{type: vector<{length}>}}}}`, and another length is refused."
            )
