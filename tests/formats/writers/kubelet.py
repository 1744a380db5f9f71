"""What Kubernetes makes of a workload before its process starts."""

import re


def templates(workload):
    """The leader's first."""
    if workload["kind"] == "Deployment":
        return [workload["spec"]["template"]]
    group = workload["spec"].get("leaderWorkerTemplate", {})
    return [group[key] for key in ("leaderTemplate", "workerTemplate") if key in group]


def container(template):
    [only] = template["spec"]["containers"]
    return only


def process(template, injected=None, secrets=None):
    """The command and environment of a template's container, in a pod whose address is loopback."""
    spec, env = container(template), dict(injected or {})
    for entry in spec["env"]:
        source = entry.get("valueFrom", {})
        if "value" in entry:
            env[entry["name"]] = expand(entry["value"], env)
        elif "fieldRef" in source:
            env[entry["name"]] = {"status.podIP": "127.0.0.1"}[source["fieldRef"]["fieldPath"]]
        elif not (reference := source["secretKeyRef"]).get("optional"):
            env[entry["name"]] = secrets[reference["name"]][reference["key"]]
    return [expand(word, env) for word in (*spec["command"], *spec["args"])], env


def expand(text, env):
    """`$$` is `$`, and `$(NAME)` a known variable. Any other byte after a `$` is taken for a whole character."""

    def filled(match):
        if match[1] is not None:
            return env.get(match[1].decode(), match[0].decode()).encode()
        return b"$" if match[2] == b"$" else match[0].decode("latin-1").encode()

    return re.sub(rb"\$(?:\(([^)]*)\)|(.))", filled, text.encode(), flags=re.DOTALL).decode(errors="replace")


def option(argv, flag):
    """The values of an option, in either spelling."""
    for position, word in enumerate(argv):
        if word.startswith(f"{flag}="):
            return [word.removeprefix(f"{flag}=")]
        if word == flag:
            rest = [*argv[position + 1 :], "-"]
            return rest[: next(index for index, value in enumerate(rest) if value.startswith("-"))]
    return None
