"""`rankplane demo`."""


def run() -> None:
    """Promote a good model and roll back two bad ones, on this machine, in about a minute."""
    from rankplane_cli.demo import tell_the_story

    tell_the_story()
