import json

import pytest

from moorage.agent.engine_secrets import inherited, masked, secrets_in


def shown(line, **env):
    return masked(line, secrets_in(env, env.items()))


@pytest.mark.parametrize(
    ("env", "line", "expected"),
    [
        ({"DATABASE_URL": "postgres://me:pw@db/x"}, "using postgres://me:pw@db/x", "using ***"),
        ({"DATABASE_URL": "postgres://me:p%40ss1@db/x"}, "bad password p@ss1", "bad password ***"),
        ({"WEBHOOK": "https://hooks.example/T0/B0"}, "POST https://hooks.example/T0/B0", "POST ***"),
        ({"DB": "host=db password=hunter2!"}, "host=db password=hunter2!", "host=db password=***"),
        ({"EXTRA": "Bearer 2c1f0b7e94d3a658"}, "sent Bearer 2c1f0b7e94d3a658", "sent Bearer ***"),
        ({"PASSPHRASE": "open sesame"}, "open sesame", "***"),
        ({"PGPASSWORD": "abc12"}, "tried abc12", "tried ***"),
        ({"TLS_KEY": "first-line\nsecond-line\n"}, "second-line", "***"),
        ({"LOGIN": 'a"b\\c-d-e-f'}, json.dumps(['a"b\\c-d-e-f']), '["***"]'),
        ({"https_proxy": "http://me:s3cret@proxy:1"}, "via http://me:s3cret@proxy:1", "via http://me:***@proxy:1"),
        ({}, "from a file: redis://:p@ss@cache:6379/0", "from a file: redis://:***@cache:6379/0"),
    ],
)
def test_a_secret_is_blanked(env, line, expected):
    assert shown(line, **env) == expected


def test_settings_and_short_values_stay_readable():
    line = "FLASH_ATTN on http://127.0.0.1:8000/v1 for me@example: false, 4096 tokens, on"
    settings = {"VLLM_ATTENTION_BACKEND": "FLASH_ATTN", "TOKENIZERS_PARALLELISM": "false", "USE_AUTH": "false"}
    assert shown(line, **settings, MAX_TOKENS="4096", MODE="on") == line


def test_an_inherited_secret_is_blanked_and_other_inherited_values_are_not():
    env = {"HF_TOKEN": "hf_0123456789", "DATA": "/srv/some/folder"}
    assert masked(" ".join(env.values()), secrets_in(env, [])) == "*** /srv/some/folder"


def test_what_engines_read_for_themselves_is_never_withheld():
    usual = {"PATH", "HOME", "LD_LIBRARY_PATH", "HF_TOKEN", "HF_HOME", "https_proxy", "NCCL_DEBUG"}
    private = {"DB_URL", "HF_TOKEN_OF_SEARCH", "VLLM_TEAM_KEY"}
    environment = dict.fromkeys({*usual, *private, "UNRELATED", "MOORAGE_ADMIN_TOKEN"}, "x")
    assert inherited(environment, usual | private).keys() == {*usual, "UNRELATED"}
