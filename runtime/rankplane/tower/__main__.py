"""A tower's process."""

from rankplane.pod.process import run_pod, settings_from_environment
from rankplane.tower.tower import Tower


def main() -> None:
    run_pod(settings_from_environment(), Tower)


if __name__ == "__main__":
    main()
