"""`rankplane history` and `rankplane export`."""

import json

from rankplane_cli.options import Context, Namespace, Output, Service, State


def history(
    name: Service, state: State = None, namespace: Namespace = None, context: Context = None, output: Output = "text"
) -> None:
    """List past rollouts, newest first. JSON adds gate readings, timings and who steered."""
    from rankplane_cli import overview
    from rankplane_cli.site import connect

    past = connect(state, namespace, context).record(name).history
    if output == "json":
        entries = [
            each.entry.model_dump(mode="json", exclude_none=True) | {"timeline": [at.wire() for at in each.timeline]}
            for each in past
        ]
        print(json.dumps(entries, indent=2))
    else:
        print("\n".join(overview.history([each.entry for each in past])) or f"No rollout of {name} has ended yet.")


def export(name: Service, state: State = None, namespace: Namespace = None, context: Context = None) -> None:
    """Print the stable release as YAML to commit."""
    from rankplane.bundles.resource import as_yaml
    from rankplane_cli.site import connect
    from rankplane_operator.rollout.release.export import export

    site = connect(state, namespace, context)
    print("".join(map(as_yaml, export(site.service(name), site.record(name)))), end="")
