"""`rankplane check`."""

import sys

from rankplane.contract.errors import InvalidError
from rankplane_cli.options import Files


def run(files: Files) -> None:
    """Validate resources without a cluster, with their bundles and tables where those can be read."""
    from rankplane_cli.check.resources import check_files

    findings = check_files(files, say=lambda line: print(line, file=sys.stderr), runs_models=True)
    for line in findings.unchecked:
        print(f"Not checked: {line}")
    for line in findings.warnings:
        print(f"Warning: {line}")
    if count := len(findings.problems):
        raise InvalidError("\n".join([f"{count} problem{'s' * (count > 1)}", *findings.problems]))
    caveat = ", as far as they could be checked" * bool(findings.unchecked)
    print(f"No problem found in {findings.resources} resource{'s' * (findings.resources > 1)}{caveat}.")
