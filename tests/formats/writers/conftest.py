import pytest
from support.planning import MODELS


@pytest.fixture(autouse=True)
def example_models(monkeypatch):
    monkeypatch.setenv("MOORAGE_MODEL_PATH", str(MODELS))
