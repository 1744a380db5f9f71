import pytest

from moorage import InputError
from moorage.spec.keys import load_keys

SECRET = "sk-2c1f0b7e94d3a658"


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "keys.yaml"
        path.write_text(text.replace("SECRET", SECRET))
        return load_keys(path)

    return load


@pytest.mark.parametrize("secret", [SECRET, "opensesame"])
@pytest.mark.parametrize(
    "text",
    [
        "SECRET",
        "SECRET: team",
        "keys: SECRET",
        "keys: [SECRET]",
        "keys: {SECRET}",
        "keys: {SECRET: team}",
        "keys: {SECRET: {models: [chat]}}",
        "keys: {SECRET: {key: a b}}",
        "keys: {SECRET: {key: '${UNSET_}'}}",
        "keys: {SECRET: {key: same}, other: {key: same}}",
        "keys: {SECRET: {key: a}, SECRET: {key: b}}",
        "keys: {team: SECRET}",
        "keys: {team: {SECRET}}",
        "keys: {team: {key:SECRET}}",
        "keys: {team: {key=SECRET}}",
        "keys: {team: {key SECRET}}",
        "keys: {team: {key: [SECRET]}}",
        "keys: {team: {key: {SECRET}}}",
        "keys: {team: {key: SECRET x}}",
        "keys: {team: {key: a, key: SECRET}}",
        "keys: {team: {key: a, requests_per_minute: SECRET}}",
        "keys: {team: {key: a, models: {SECRET: 1}}}",
        "keys: {team: {key: *SECRET}}",
        "keys: {team: {key: !SECRET!x y}}",
        "keys: {team: {key: &SECRET }}",
        "keys: {team: {key: 'SECRET}}",
        "keys: {team: {key: @SECRET}}",
        "keys: {a: {key: SECRET}, b: {key: SECRET}}",
    ],
)
def test_an_error_has_its_line_and_never_a_secret(load, text, secret):
    with pytest.raises(InputError) as refusal:
        load(text.replace("SECRET", secret))
    assert secret not in repr(refusal.value.findings)
    assert {finding.location.line for finding in refusal.value.findings} == {1}


def test_a_key_typed_inside_a_variable_is_not_quoted(load):
    with pytest.raises(InputError, match="this variable is not set") as refusal:
        load("keys: {team: {key: '${a2c1f0b7e94d3a658}'}}")
    assert "2c1f0b" not in repr(refusal.value.findings)


def test_a_mistyped_key_still_gets_advice(load):
    with pytest.raises(InputError) as refusal:
        load("keys:\n  team:\n    key: SECRET\n    modles: [chat]\n")
    [finding] = refusal.value.findings
    assert (finding.location.line, finding.fixes[0].summary) == (4, "did you mean models?")


@pytest.mark.parametrize("entry", ["SECRET: {key: search}", "SECRET: {key: SECRET}", "for SECRET: {key: SECRET}"])
def test_a_name_that_is_a_secret_is_replaced(load, entry):
    keys = load(f"keys: {{{entry}}}")
    assert list(keys.by_name) == ["entry 1"]
    assert "looks like a key" in keys.warnings[0].message
    assert SECRET not in repr(keys)


def test_a_name_that_only_looks_random_stays(load):
    keys = load("keys: {507f1f77bcf86cd799439011: {key: SECRET, models: []}}")
    assert (list(keys.by_name), keys.warnings) == (["507f1f77bcf86cd799439011"], ())


@pytest.mark.parametrize("key", ["${TEAM_KEY:?unset}", "${TEAM_KEY-other}", "${TEAM-KEY}", "${env:TEAM_KEY}"])
def test_a_variable_that_cannot_be_filled_in_is_never_the_key(load, key):
    with pytest.raises(InputError, match="is not filled in"):
        load(f"keys: {{team: {{key: '{key}'}}}}")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("key: k", "fewer than 12 characters"),
        ("key: $SEARCH_TEAM_KEY", "looks like a variable"),
        ("key: '%SEARCH_TEAM_KEY%'", "looks like a variable"),
        ("key: !ENV SEARCH_TEAM_KEY", "tag means nothing"),
        ("key: SECRET\n    models: chat, embed", "several names"),
        ("key: SECRET\n    models:", "may use no model"),
    ],
)
def test_a_likely_slip_gets_a_warning(load, keys, said):
    [warning] = load(f"keys:\n  team:\n    {keys}\n").warnings
    assert said in warning.message
    assert warning.location.line == 3 + keys.count("\n")


@pytest.mark.parametrize("key", ["0012345678901", "0x0123456789ab", "1_000_000_000", "123456789e123", "TRUE"])
def test_a_key_keeps_its_spelling(load, key):
    assert load(f"keys: {{007: {{key: {key}}}}}").by_name["007"].key == key
