"""The ModelBundle that points at a built bundle, as YAML for Git."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from rankplane.bundles.manifest import Manifest
from rankplane.contract.errors import InvalidError
from rankplane.contract.release import BundleRef

_LABEL_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL_NAME}")
_LABEL_VALUE = re.compile(f"({_LABEL_NAME})?")


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that kubectl, unlike PyYAML, would read as a number or a boolean: 1e3, 0o7, y."""


_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"^([-+.]*[0-9][-+.0-9_eEoO]*|[yYnN])$"), None)


def check_labels(labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        if not (_LABEL_KEY.fullmatch(key) and _LABEL_VALUE.fullmatch(value)):
            raise InvalidError(
                f'"{key}={value}" is not a Kubernetes label. Each side takes up to 63 letters, digits, "-", "_" '
                'and ".", and starts and ends with a letter or digit.'
            )


def model_bundle(ref: BundleRef, manifest: Manifest, labels: Mapping[str, str]) -> dict[str, Any]:
    trained = {"trainedAt": manifest.trained_at} if manifest.trained_at else {}
    return {
        "apiVersion": "rankplane.dev/v1alpha1",
        "kind": "ModelBundle",
        "metadata": {"name": manifest.name, **({"labels": dict(labels)} if labels else {})},
        "spec": ref.wire() | manifest.facts().wire() | trained,
    }


def as_yaml(resource: Mapping[str, Any]) -> str:
    """It opens with a separator, so that several can be appended to one file."""
    return yaml.dump(resource, Dumper=_Dumper, sort_keys=False, explicit_start=True)


def as_terse_yaml(content: Mapping[str, Any], on_one_line: bool = False) -> str:
    """As people write it, with the innermost mappings in braces."""
    style = True if on_one_line else None
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, default_flow_style=style, width=1 << 20)
