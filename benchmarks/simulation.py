"""The controller's simulation over many seeds, on all cores.

usage: python benchmarks/simulation.py [--seeds N] [--first N] [--processes N]
       python benchmarks/simulation.py --show SEED

Exits 1 when a seed fails. `--show` shrinks that seed, and prints its events and a line for tests/simulation/kept.jsonl.
"""

import argparse
import gc
import json
import sys
import time
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from simulation.scenarios import SETUPS, play, scenario_of
from simulation.shrinking import failure_of, shrunk
from simulation.trace import lines_of


def run(seeds):
    gc.collect()
    gc.freeze()  # Or each collection would go through all that the planner has answered.
    began = time.process_time()
    return {seed: failure_of(scenario_of(seed)) for seed in seeds}, time.process_time() - began


def show(seed):
    scenario, trace = scenario_of(seed), []
    scenario = shrunk(scenario) if failure_of(scenario) else scenario
    try:
        play(scenario, trace)
    finally:
        print(*lines_of(trace), json.dumps({"name": f"seed {seed}", **scenario}), sep="\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--show", type=int, metavar="SEED")
    arguments = parser.parse_args()
    if arguments.show is not None:
        return show(arguments.show)
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    failed = done = seconds = 0
    with Pool(arguments.processes) as pool:
        # Those that share a cluster and its configs go to one process, which remembers their plans.
        for failures, took in pool.imap_unordered(run, (seeds[at::SETUPS] for at in range(SETUPS))):
            for seed in filter(failures.get, failures):
                failed += 1
                print(f"seed {seed}: {failures[seed]}", flush=True)
            done, seconds = done + len(failures), seconds + took
            print(f"{done:,} run", end="\r", file=sys.stderr)
    print(f"{done - failed:,} of {done:,} seeds passed, in {seconds:.0f} s of CPU")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
