"""Whole cards, leased from Ray with one placement group each.

Ray cannot be asked for a particular card. So we claim a node's free cards, read back which ones
we got, and give back those we do not want.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

CLAIM_SECONDS = 20
SETTLE_SECONDS = 1.5
"""Ray's view of a node lags a release, so for this long a claim with no card may still get one."""


@dataclass(frozen=True)
class Lease:
    node_id: str
    ray_name: str
    """As `ray.get_gpu_ids()` gives it: an index, or an entry of the node's CUDA_VISIBLE_DEVICES."""
    group: PlacementGroup

    def release(self) -> None:
        remove_placement_group(self.group)


@ray.remote(num_cpus=0, num_gpus=1, max_calls=0, max_retries=0)
def _card_in_hand() -> str:
    return str(ray.get_gpu_ids()[0])


def claim_free(most: Mapping[str, int]) -> list[Lease]:
    """Lease as many whole cards as are free, up to a number for each node id."""
    deadline = time.monotonic() + CLAIM_SECONDS
    claims = [
        (node_id, placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": node_id}]))
        for node_id, count in most.items()
        for _ in range(count)
    ]
    leases: list[Lease] = []
    try:
        granted = _granted(claims, deadline)
        asked = {_ask_which_card(group): (node_id, group) for node_id, group in granted}
        answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=max(deadline - time.monotonic(), 1))
        for answer in answered:
            node_id, group = asked[answer]
            try:
                leases.append(Lease(node_id, ray.get(answer), group))
            except ray.exceptions.RayError:
                continue  # Its node has just died, which the heartbeat will report.
        return leases
    finally:
        kept = {lease.group.id for lease in leases}
        for _, group in claims:
            if group.id not in kept:
                remove_placement_group(group)


def _granted(claims: list[tuple[str, PlacementGroup]], deadline: float) -> list[tuple[str, PlacementGroup]]:
    """A group that cannot be placed raises nothing and stays pending for ever, so its state is polled."""
    settled = time.monotonic() + SETTLE_SECONDS
    while True:
        tables = [placement_group_table(group) for _, group in claims]
        pending = [table["stats"]["scheduling_state"] for table in tables if table["state"] != "CREATED"]
        refused = all(state in ("NO_RESOURCES", "INFEASIBLE") for state in pending)
        if not pending or time.monotonic() > (settled if refused else deadline):
            return [claim for claim, table in zip(claims, tables, strict=True) if table["state"] == "CREATED"]
        time.sleep(0.05)


def _ask_which_card(group: PlacementGroup) -> "ray.ObjectRef[str]":
    return _card_in_hand.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
