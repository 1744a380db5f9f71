import os

import pytest


@pytest.fixture(scope="session")
def vllm_command():
    if not (command := os.environ.get("MOORAGE_TEST_VLLM")):
        pytest.skip("set MOORAGE_TEST_VLLM to a `vllm` command that runs on this machine")
    return command
