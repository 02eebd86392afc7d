"""`rankplane replay`."""

from pathlib import Path
from typing import Annotated

import typer

from rankplane_cli.options import Files, KafkaSecret, Output, kafka_settings


def run(
    files: Files,
    against: Annotated[
        list[Path], typer.Option(exists=True, help="The YAML file or folder of the old release. It can be repeated.")
    ],
    requests: Annotated[
        str,
        typer.Option(
            "--requests", "--dump", help="A file of JSON lines, with or without labels; or a dump's folder or topic."
        ),
    ],
    service: Annotated[str | None, typer.Option(help="The RankService. Default: the first.")] = None,
    prediction: Annotated[
        str | None, typer.Option(help="What a file's labels are about, such as ctr.score. Default: the score's model.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most requests to replay.")] = 20_000,
    report: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the HTML report here.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Also exit 1 if there is too little evidence.")] = False,
    output: Output = "text",
    kafka_secret: KafkaSecret = None,
) -> None:
    """Judge a new release against the old one offline, with the rollout's gates. Exits 1 if a gate would fail."""
    import asyncio

    from rich.console import Console

    from rankplane_cli.replay.contenders import read_contenders
    from rankplane_cli.replay.judging import replay
    from rankplane_cli.replay.recording import read_recording
    from rankplane_cli.replay.result import describe, page_of

    if report and not report.absolute().parent.is_dir():
        raise typer.BadParameter(f"the folder {report.parent} does not exist.", param_hint="--report")
    contenders = read_contenders(files, against, service)
    with Console(stderr=True).status("Reading the requests") as status:
        recording = read_recording(requests, limit, prediction, kafka_settings(kafka_secret))
        result = asyncio.run(replay(contenders, recording, status.update))
    print(result.model_dump_json(indent=2, exclude={"summary"}) if output == "json" else describe(result))
    if report:
        report.write_text(page_of(result, contenders.new.bundles).html(), encoding="utf-8")
    if result.verdict == "Fail" or (strict and result.verdict != "Pass"):
        raise typer.Exit(1)
