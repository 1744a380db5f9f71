"""Short ways for a test to describe a world and to look at it."""

HALF = {"share": 0.45, "max_model_len": 4096}
WHOLE = {"share": 0.8, "max_model_len": 4096}
ON_DEMAND = {"replicas": {"min": 0}}
NEXT = {"env": {"VERSION": "2"}}


def gpus(count):
    return {"a": ["H100"] * count}


def nodes(names):
    return {name: ["H100"] for name in names}


def config(top=None, **models):
    return {"models": models, **(top or {})}


def engines(world, model):
    """The ids of those that get its requests."""
    return {each.id for each in world.state.table.routes[model].endpoints}


def replicas(world, model):
    """As its running engines were started."""
    return [process.spec.launch.replica for _, process in world.alive(model) if not process.spec.node_rank]


def places(world, model):
    return sorted((rank.node, rank.gpu) for replica in replicas(world, model) for rank in replica.ranks)


def states(world, model):
    return [str(each.state) for each in world.status().replicas if each.model == model]


def codes(report):
    return [str(finding.code) for finding in report.findings if finding.severity != "note"]


def finding(report, code):
    [found] = [each for each in report.findings if each.code == code]
    return found


def starts(world, model):
    return sum(subject.startswith(f"{model}/") and text.startswith("starting") for subject, text in world.log)


def watch(world, look, until):
    """Each different value that `look` gives, event by event."""
    seen = []

    def is_done():
        if [value := look()] != seen[-1:]:
            seen.append(value)
        return until()

    world.run_until(is_done, within=100_000)
    return seen
