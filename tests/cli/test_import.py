import json

from support.serving import EXAMPLE_MODELS

from moorage.cli.main import main

MODEL = "meta-llama/Llama-3.1-8B-Instruct"


def test_what_it_prints_plans(tmp_path, capsys, monkeypatch):
    command = "docker run --gpus all vllm/vllm-openai /models/chat --served-model-name chat -tp 2"
    (tmp_path / "start.sh").write_text(command)
    assert main(["import", str(tmp_path / "start.sh"), "--folder", f"/models/chat={MODEL}"]) == 0
    (tmp_path / "moorage.yaml").write_text(capsys.readouterr().out)
    monkeypatch.setenv("MOORAGE_MODEL_PATH", str(EXAMPLE_MODELS))
    assert main(["plan", str(tmp_path / "moorage.yaml"), "--gpus", "2xL4", "--json"]) == 0
    [replica] = json.loads(capsys.readouterr().out)["replicas"]
    assert (replica["model"], replica["tensor_parallel_size"]) == ("chat", 2)


def test_it_needs_neither_the_model_nor_hardware(capsys):
    assert main(["import", "--json", "--", "vllm", "serve", "nobody/has-this", "--max_model_len", "4k"]) == 0
    got = json.loads(capsys.readouterr().out)
    assert (got["verdict"], got["findings"]) == ("runs", [])
    assert "max_model_len: 4000" in got["text"]


def test_a_file_that_is_no_deployment_exits_2_and_prints_no_config(tmp_path, capsys):
    (tmp_path / "notes.yaml").write_text("a: 1")
    assert main(["import", str(tmp_path / "notes.yaml")]) == 2
    shown = capsys.readouterr()
    assert (shown.out, "found no model server" in shown.err) == ("", True)
