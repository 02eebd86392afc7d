"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Service = Annotated[str, typer.Argument(metavar="NAME", help="The RankService.")]
Files = Annotated[
    list[Path],
    typer.Option("--filename", "-f", exists=True, help="A YAML file, or a folder of them. It can be repeated."),
]
State = Annotated[
    Path | None, typer.Option("--state", help="The state folder of `rankplane up`, instead of a cluster.")
]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
Context = Annotated[str | None, typer.Option("--context", help="As for kubectl.")]
Output = Annotated[Literal["text", "json"], typer.Option("--output", "-o", help="For people, or for programs.")]
KafkaSecret = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="A folder with a file for each librdkafka setting.")
]


def kafka_settings(secret: Path | None) -> dict[str, str]:
    from rankplane.contract.pod import read_secret
    from rankplane.contract.sources import SecretRef

    folder = secret.resolve() if secret else None
    return read_secret(folder.parent, SecretRef.model_construct(name=folder.name)) if folder else {}
