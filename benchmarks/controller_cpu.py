"""The controller's own CPU time for 1,000 replicas on 64 GPUs, beside that for 200 on 16, in the simulated world.

usage: python benchmarks/controller_cpu.py

No two engines become ready together, so each has a report and a step of its own: the worst case.
Each figure is the least of three runs.
Exits 1 when five times the replicas take more than six times the CPU to start or to recover.
"""

import gc
import random
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from simulation.engine import CRASH
from simulation.world import World

from moorage.controller.events import Tick

MOST = 6
RUNS = 3
IDLE_TICKS = 200
MODEL = {"share": 0.05, "max_model_len": 1024, "max_num_seqs": 8, "enforce_eager": True}


class Stopwatch:
    """In place of the invariants, which look at everything after every event."""

    def __init__(self):
        self.seconds = Counter()
        self.error_was_injected = self.delay_was_injected = False

    def timed(self, what, function, *arguments):
        began = time.process_time()
        result = function(*arguments)
        self.seconds[what] += time.process_time() - began
        return result

    def checked(self, step, state, event):
        return self.timed("step", step, state, event)

    def check_start(self, agent, spec):
        agent.world.load_seconds = random.uniform(3, 9)


class TimedWorld(World):
    def result_of(self, job):
        return self.invariants.timed("jobs", job.run)


def measure(replicas, nodes, each):
    """Seconds in `step` and in jobs, for each thing that the fleet goes through."""
    random.seed(0)
    models = {f"m{at}": {**MODEL, "replicas": each} for at in range(replicas // each)}
    world = TimedWorld({f"n{at}": ["H200"] * 8 + [4096] for at in range(nodes)}, {"models": models})
    watch = world.invariants = Stopwatch()

    def start():
        assert world.answer(world.startup).applied

    def recover():
        for agent, process in world.alive():
            world.clock.after(random.random(), agent.fail, process, CRASH)
        world.run(600)

    def idle():
        for _ in range(IDLE_TICKS):
            world.tell(Tick)

    figures = {}
    for phase in (start, recover, idle):
        watch.seconds = figures[phase.__name__] = Counter()
        gc.collect()
        gc.freeze()
        phase()
        assert sum(len(route.endpoints) for route in world.state.table.routes.values()) == replicas
    return figures


def main():
    measure(8, 1, 2)
    missed = False
    print(f"{'ms in step + in jobs':32}{'200 replicas':>16}{'1,000 replicas':>16}{'ratio':>7}")
    for title, small, large in (("2 models", 100, 500), ("2 replicas a model", 2, 2)):
        runs = [(measure(200, 2, small), measure(1000, 8, large)) for _ in range(RUNS)]
        few, many = (
            {phase: min((run[phase] for run in size), key=Counter.total) for phase in size[0]}
            for size in zip(*runs, strict=True)
        )
        for phase in few:
            scale, digits = (1000 / IDLE_TICKS, 2) if phase == "idle" else (1000, 0)
            cells = (
                f"{each['step'] * scale:.{digits}f} + {each['jobs'] * scale:.0f}" for each in (few[phase], many[phase])
            )
            ratio = many[phase].total() / few[phase].total()
            missed |= ratio > MOST and phase != "idle"
            print(f"{f'{title}, {phase}':32}{''.join(f'{cell:>16}' for cell in cells)}{ratio:7.1f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
