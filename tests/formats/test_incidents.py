"""Public reports of deployments that failed or worked, where a folder of them is at hand."""

import json
import os
from pathlib import Path

import pytest

from moorage.app.checking import check
from moorage.spec.cluster_file import load_cluster

INCIDENTS, MODELS = os.environ.get("MOORAGE_TEST_INCIDENTS"), os.environ.get("MOORAGE_TEST_MODELS")
VERDICTS = {"fails": {"fails"}, "flagged": {"fails", "at-risk"}, "starts": {"runs", "at-risk"}, "runs": {"runs"}}
FOLDERS = (
    sorted(path.parent for each in INCIDENTS.split(":") for path in Path(each).absolute().glob("*/expected.json"))
    if INCIDENTS
    else [Path("none")]
)


@pytest.mark.skipif(not (INCIDENTS and MODELS), reason="MOORAGE_TEST_INCIDENTS and MOORAGE_TEST_MODELS are not set")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_an_incident_is_judged_as_it_turned_out(folder, request, monkeypatch):
    models = Path(MODELS).absolute()
    request.getfixturevalue("offline")
    monkeypatch.setenv("MOORAGE_MODEL_PATH", str(models))
    expected = json.loads((folder / "expected.json").read_text())
    files = [folder / name for name in expected["inputs"]]
    found = check(files, load_cluster(folder / "cluster.yaml"), engine_version=expected.get("engine_version"))
    codes = {finding.code for finding in found.findings if finding.severity != "note"}
    assert found.verdict in VERDICTS[expected["expect"]], found.findings
    assert "any_of" not in expected or codes & set(expected["any_of"])
    assert codes >= set(expected.get("all_of", ()))
    assert not codes & set(expected.get("none_of", ()))
