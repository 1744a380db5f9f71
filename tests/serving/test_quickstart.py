"""The quickstart on its real models, through the official client. The tests share a server; the last kills it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy
import openai
import psutil
import pytest
from support.serving import CHAT_MODEL, EMBEDDING_MODEL, ROOT, is_alive, served, traffic, wait_for

QUESTION = [{"role": "user", "content": "Name three things that you find in a harbour."}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # On a machine with GPUs too, this runs in float32 on the CPU, which the comparisons need.
    env = {"CUDA_VISIBLE_DEVICES": "", "PATH": os.defpath}
    with served(tmp_path_factory.mktemp("quickstart"), ROOT / "examples/quickstart.yaml", env=env) as running:
        yield running


@pytest.fixture(scope="module")
def transformers_answer():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype="float32")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=GREEDY["max_tokens"], do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_chat_equals_transformers_generate(server, transformers_answer):
    answer = server.client.chat.completions.create(messages=QUESTION, **GREEDY)
    assert answer.choices[0].message.content == transformers_answer
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_stream_says_the_same_in_pieces(server, transformers_answer):
    chunks = server.client.chat.completions.create(messages=QUESTION, stream=True, **GREEDY)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == transformers_answer
    assert len(pieces) > 5


def test_stop_cuts_the_answer_before_the_word(server, transformers_answer):
    word = transformers_answer.split()[4]
    choice = server.client.chat.completions.create(messages=QUESTION, stop=[word], **GREEDY).choices[0]
    assert (choice.message.content, choice.finish_reason) == (transformers_answer.partition(word)[0], "stop")


def test_completions_continue_a_prompt(server):
    assert "Paris" in server.client.completions.create(prompt="The capital of France is", **GREEDY).choices[0].text


def test_embeddings_equal_sentence_transformers(server):
    from sentence_transformers import SentenceTransformer

    texts = ["A ship rests at its mooring.", "Ein Satz auf Deutsch, etwas länger als der erste."]
    ours = [item.embedding for item in server.client.embeddings.create(model="embed", input=texts).data]
    theirs = SentenceTransformer(EMBEDDING_MODEL, device="cpu").encode(texts)
    assert numpy.linalg.norm(ours, axis=1) == pytest.approx(1, abs=1e-4)
    assert (numpy.sum(ours * theirs, axis=1) > 0.999).all()


def test_models_are_listed_with_their_lengths(server):
    assert {model.id: model.max_model_len for model in server.client.models.list()} == {"chat": 4096, "embed": 256}


def test_bad_requests_get_openai_errors(server):
    with pytest.raises(openai.NotFoundError):
        server.ask("no-such-model")
    with pytest.raises(openai.BadRequestError, match=r"4,?096"):
        server.client.completions.create(model="chat", prompt="harbour " * 5000)


def test_the_printed_request_works_when_pasted(server):
    wait_for(lambda: "curl" in server.output)
    command = server.output[server.output.index("curl") :].partition("\n\n")[0]
    pasted = subprocess.run(command, shell=True, capture_output=True, check=True)
    assert json.loads(pasted.stdout)["choices"][0]["message"]["content"]


def test_status_and_logs_describe_the_engines(server):
    status = json.loads(server.run("status", "--json").stdout)
    chat = status["replicas"][0]
    assert (status["verdict"], chat["model"], chat["state"], chat["engine"]) == ("runs", "chat", "ready", "builtin")
    assert chat["measured_kv_cache_tokens"] == chat["kv_cache_tokens"] >= 4 * 4096
    assert "KV cache" in server.run("logs", "chat").stdout


def test_engines_stay_within_their_budgets(server):
    for replica in server.replicas():
        status = Path(f"/proc/{replica['pids'][0]}/status").read_text()
        peak_bytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        assert peak_bytes <= replica["ranks"][0]["budget_bytes"]


def test_the_server_is_small_and_has_no_torch(server):
    process = psutil.Process(server.process.pid)
    assert process.memory_info().rss < 150e6
    assert not [mapped.path for mapped in process.memory_maps() if "torch" in mapped.path]


def test_a_killed_engine_comes_back_and_the_other_never_notices(server):
    [killed], bystander = server.pids("chat"), server.pids("embed")
    with traffic(lambda: server.client.embeddings.create(model="embed", input="still here"), clients=1) as answers:
        os.kill(killed, signal.SIGKILL)
        assert server.ask("chat")
    assert answers
    assert server.pids("embed") == bystander
    assert [replica["restarts"] for replica in server.replicas()] == [1, 0]


def test_no_engine_outlives_a_killed_server(server):
    engines = server.pids()
    assert len(engines) == 2
    server.process.kill()
    wait_for(lambda: not any(map(is_alive, engines)), timeout=3)
