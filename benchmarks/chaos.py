"""10,000 requests through 50 faults and 10 applies, on a real Ray cluster with scripted engines.

python benchmarks/chaos.py [--seed N]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import cards, chaos, scripted_engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("seed", 0), ("requests", 10_000), ("faults", 50), ("applies", 10)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tally = chaos.run_chaos(
            cards.build(folder), scripted_engine.install(folder), folder, **vars(parser.parse_args())
        )

    print(f"{tally.whole:,} requests whole, {len(tally.broken)} not; the slowest took {tally.slowest_seconds:.1f} s")
    print(f"events: {dict(tally.done)}")
    for kind, seconds in sorted(tally.seconds_to_leave.items()):
        print(f"{kind}: out of service after {statistics.median(seconds):.2f} s (median), {max(seconds):.2f} s (most)")
    print(f"leaked: {len(tally.leaked_processes)} processes, {tally.leaked_leases:g} leases", *tally.broken, sep="\n")
    return bool(tally.broken or tally.leaked_processes or tally.leaked_leases)


if __name__ == "__main__":
    sys.exit(main())
