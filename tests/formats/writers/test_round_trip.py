"""An export is another tool's deployment, so `check` and `import` must make sense of it."""

import pytest
from formats.writers.cases import CASES, EVERY_EXPORT, export_of

from moorage.app.checking import check
from moorage.app.importing import import_deployment
from moorage.app.planning import plan
from moorage.spec.config_file import load_config

every_export = pytest.mark.parametrize(("case", "target"), EVERY_EXPORT)


@pytest.fixture
def file(tmp_path, case, target):
    path = tmp_path / f"{target}.yaml"
    path.write_text(export_of(case, target).text, encoding="utf-8")
    return path


@every_export
def test_check_gives_an_export_its_plans_verdict(file, case, target):
    deployment, hardware = CASES[case][0]()
    checked = check(file, hardware)
    assert checked.verdict == plan(deployment, hardware).verdict, checked.findings


@every_export
def test_an_imported_export_plans_with_the_same_models(file, case, target, monkeypatch):
    deployment, hardware = CASES[case][0]()
    # Values under env are not exported, so they come back as variables.
    for variable in ("VLLM_LOGGING_LEVEL", "MODEL_CHAT__VLLM_LOGGING_LEVEL"):
        monkeypatch.setenv(variable, "INFO")
    file.write_text(import_deployment([str(file)], {}).text, encoding="utf-8")
    imported = load_config(file)
    replanned = plan(imported, hardware)
    assert replanned.verdict != "fails", replanned.findings

    def essentials(config):
        return {
            name: (each.source, each.replicas.min, each.chat_template) for name, each in config.placed_models.items()
        }

    assert essentials(imported) == essentials(deployment)
