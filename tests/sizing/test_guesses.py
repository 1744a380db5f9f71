"""A guess about a family that Moorage does not know is never a verdict."""

import pytest
from sizing.builders import LLAMA_8B, MIXTURE, save

from moorage.app.checking import check
from moorage.app.estimating import estimate
from moorage.spec.cluster_file import load_cluster

NOVEL = LLAMA_8B | {"model_type": "novel"}


def estimated(folder, gpu, **keys):
    return estimate(model=str(folder), gpu=gpu, engine_version="0.33.0", max_model_len=4096, **keys)


def checked(folder, gpu):
    (folder / "start.sh").write_text(f"vllm serve {folder} --max-model-len 4096\n")
    (folder / "cluster.yaml").write_text(f"nodes:\n  - gpus: 1 x {gpu}\n")
    return check([folder / "start.sh"], cluster=load_cluster(folder / "cluster.yaml"), engine_version="0.33.0")


def severities(report):
    return {finding.code: finding.severity for finding in report.findings if finding.severity != "note"}


@pytest.mark.parametrize("judge", [estimated, checked])
def test_a_guess_is_at_risk_whether_or_not_it_seems_to_fit(tmp_path, judge):
    save(tmp_path, LLAMA_8B)
    assert (judge(tmp_path, "H100").verdict, judge(tmp_path, "RTX 3070").verdict) == ("runs", "fails")
    save(tmp_path, NOVEL)
    assert severities(judge(tmp_path, "H100")) == {"architecture-unknown": "warning"}
    assert severities(judge(tmp_path, "RTX 3070")) == {
        "architecture-unknown": "warning",
        "weights-do-not-fit": "warning",
    }


def test_the_warning_says_what_was_assumed(tmp_path):
    save(tmp_path, LLAMA_8B | MIXTURE | {"model_type": "novel", "first_k_dense_replace": 2})
    [finding] = estimated(tmp_path, "H100").findings
    assert "32 layers like a Llama's with 64 experts in 30 of them" in finding.message


@pytest.mark.parametrize(("ranks", "severity"), [(5, "error"), (3, "warning")])
def test_only_the_attention_heads_must_divide_for_certain(tmp_path, ranks, severity):
    save(tmp_path, NOVEL | {"num_attention_heads": 24})
    assert severities(estimated(tmp_path, "H100", tensor_parallel_size=ranks))["heads-not-divisible"] == severity


def test_a_length_that_the_config_leaves_out_is_a_guess_too(tmp_path):
    save(tmp_path, NOVEL | {"max_position_embeddings": None})
    assert severities(estimated(tmp_path, "H100"))["context-beyond-model"] == "warning"
