"""Simulated rollouts, polled as often as the operator polls: `python -m benchmarks.rollouts [ROLLOUTS]`."""

import sys
from collections import Counter
from statistics import median

from benchmarks.simulation.rollouts import KINDS, RATES, roll_out

POLL_SECONDS = 2


def main(rollouts: int) -> None:
    for rate in RATES:
        for kind, model in KINDS.items():
            endings = [roll_out(model, rate, seed, lambda _: POLL_SECONDS) for seed in range(rollouts)]
            outcomes = ", ".join(f"{count} {name}" for name, count in Counter(end.outcome for end in endings).items())
            seen, seconds = sum(end.seen_by_users for end in endings), median(end.seconds for end in endings)
            print(f"{rate:>4}/s  {kind:<22} {outcomes}; {seen} reached users; median {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
