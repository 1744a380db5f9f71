"""Each engine gets its own secrets and no others, and its log shows none."""

import json
import signal

from support.scripted_engine import starts
from support.serving import served, wait_for, write_config

SECRETS = {
    "SEARCH_LOGIN": "login-of-search",
    "UPSTREAM": "key-of-the-upstream",
    "TEAM": "key-of-the-first-team",
    "LATER_TEAM": "key-of-a-later-team",
    "LATER_LOGIN": "login-of-a-later-model",
}


def secrets_of(model, folder):
    """Which secrets its latest engine could read, under any name."""
    env = [start["env"] for start in starts(folder) if start["model"] == model][-1]
    return {name for name, value in SECRETS.items() if value in json.dumps(env)}


def test_an_engine_inherits_no_secret_of_another(scripted, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("keys:\n  team:\n    key: ${TEAM}\n")
    search = {"env": {"DB": "postgres://me:${SEARCH_LOGIN}@db/x", "PATH": "/opt/bin:${PATH}", "HUB": "${HF_TOKEN}"}}
    outside = {"url": "http://127.0.0.1:1/v1", "api_key": "${UPSTREAM}"}
    env = {**SECRETS, "HF_TOKEN": "hf_for_everyone"}
    config = scripted({"spare": "keep"}, search=search, chat={}, outside=outside)
    with served(tmp_path, config, "--api-key-file", keys, env=env) as server:
        unnamed = {"LATER_TEAM", "LATER_LOGIN"}
        assert (secrets_of("search", tmp_path), secrets_of("chat", tmp_path)) == ({"SEARCH_LOGIN", *unnamed}, unnamed)
        assert all(start["env"].keys() >= {"PATH", "HF_TOKEN"} for start in starts(tmp_path))

        keys.write_text("keys:\n  team:\n    key: ${LATER_TEAM}\n")
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "applied: no change" in server.output)
        (other := tmp_path / "other").mkdir()
        later = scripted({"spare": "keep"}, later={"env": {"LOGIN": "${LATER_LOGIN}"}}, plain={})
        assert server.run("apply", write_config(other, later), env=env).returncode == 0
        assert (secrets_of("later", tmp_path), secrets_of("plain", tmp_path)) == ({"LATER_LOGIN"}, set())


def test_what_an_engine_prints_of_its_env_is_blanked(scripted, scripted_command, tmp_path):
    talkative = tmp_path / "talkative"
    says = '[ "$1" = serve ] && echo "I have $DATABASE_URL and $SEARCH_LOGIN and $REGION"'
    talkative.write_text(f'#!/bin/sh\n{says}\nexec {scripted_command} "$@"\n')
    talkative.chmod(0o755)
    top = {"engines": {"vllm": {"command": str(talkative)}}}
    own = {"DATABASE_URL": "postgres://me:hunter2@db/x", "EXTRA": "as ${SEARCH_LOGIN}", "REGION": "a-private-region"}
    with served(tmp_path, scripted(top, chat={"env": own}), env=SECRETS) as server:
        assert "I have *** and *** and ***" in server.run("logs", "chat").stdout
