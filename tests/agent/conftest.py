from contextlib import closing

import pytest
from agent.driving import DrivenNode


@pytest.fixture
def node(scripted_command, tmp_path):
    with closing(DrivenNode(scripted_command, tmp_path)) as node:
        yield node
