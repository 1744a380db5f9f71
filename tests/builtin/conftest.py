import pytest
from builtin.launching import MIB, SMOL, Engine, folder_of


@pytest.fixture(scope="package")
def smol():
    # The budget is the documented formula's: the process, the weights, and the checkpoint mapped while they load.
    with Engine(folder_of(SMOL), key="engine-secret", memory_bytes=(640 + 513 + 257) * MIB) as engine:
        yield engine.ready()
