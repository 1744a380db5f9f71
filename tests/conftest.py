import pytest
from support import scripted_engine

pytest_plugins = ["support.cards", "support.vllm"]


@pytest.fixture(scope="session")
def scripted_command(tmp_path_factory):
    return scripted_engine.install(tmp_path_factory.mktemp("scripted"))
