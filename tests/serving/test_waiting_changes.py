"""While a change waits: what can be seen and done meanwhile, and the ways back."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import psutil
from support import scripted_engine
from support.scripted_engine import counted
from support.serving import codes, free_port, is_alive, served, wait_for, write_config


def test_a_change_that_hangs_says_why_blocks_no_dry_run_and_can_be_cancelled(scripted, gate, tmp_path):
    with served(tmp_path, scripted(chat={})) as server:
        before = server.pids()
        with server.applying(tmp_path, scripted(chat={"env": gate.start})) as apply:
            [hung] = wait_for(gate.arrivals)
            with server.applying(tmp_path, scripted(chat={}, new={}), "--dry-run") as dry_run:
                assert dry_run.exit_code() == 0
                assert "new" in dry_run.output
            wait_for(lambda: "chat/0 is starting" in apply.output)

            assert server.run("apply", "--cancel").returncode == 0
            assert apply.exit_code() == 1
            assert "change-cancelled" in apply.output
        assert (server.pids(), is_alive(hung), server.status()["verdict"]) == (before, False, "runs")

        again = server.run("apply", "--cancel", "--json")
        assert (again.returncode, json.loads(again.stdout)["applied"]) == (0, False)
        assert server.ask("chat") == counted(4)


def test_ctrl_c_says_that_the_change_goes_on_and_it_does(scripted, gate, tmp_path):
    with served(tmp_path, scripted(chat={})) as server:
        with server.applying(tmp_path, scripted(chat={"env": gate.start})) as apply:
            new = wait_for(gate.arrivals)
            apply.process.send_signal(signal.SIGINT)
            assert apply.exit_code() != 0
            assert "goes on" in apply.output
            assert "--cancel" in apply.output
            assert "Traceback" not in apply.output
        gate.open()
        wait_for(lambda: server.pids() == new)
        assert server.ask("chat") == counted(4)


def test_cancel_with_a_file_puts_that_in_the_place_of_the_change(scripted, gate, tmp_path):
    with served(tmp_path, scripted(chat={})) as server:
        with server.applying(tmp_path, scripted(chat={"env": gate.start})) as first:
            [hung] = wait_for(gate.arrivals)
            code, outcome = server.apply(tmp_path, scripted(chat={"max_model_len": 1024}), "--cancel")
            assert (code, outcome["applied"], first.exit_code()) == (0, True, 1)
        assert [(each["state"], each["max_model_len"]) for each in server.replicas()] == [("ready", 1024)]
        assert not is_alive(hung)


def test_undo_goes_back_one_change(scripted, tmp_path):
    with served(tmp_path, scripted(chat={"max_model_len": 512}, other={})) as server:
        bystander, nothing_to_undo = server.pids("other"), server.run("apply", "--undo")
        assert nothing_to_undo.returncode != 0
        assert "Traceback" not in nothing_to_undo.stderr
        assert server.apply(tmp_path, scripted(chat={"max_model_len": 1024, "aliases": ["gpt"]}, other={}))[0] == 0

        outcome = json.loads(server.run("apply", "--undo", "--json").stdout)
        assert outcome["applied"]
        assert [(change["model"], change["kind"]) for change in outcome["changes"]] == [("chat", "replaced")]
        assert [each["max_model_len"] for each in server.replicas("chat")] == [512]
        assert sorted(model.id for model in server.client.models.list()) == ["chat", "other"]
        assert server.pids("other") == bystander
        assert "config-file-differs" not in codes(outcome)


def test_a_key_is_revoked_without_waiting_for_a_change(scripted, gate, tmp_path):
    keys = tmp_path / "keys.yaml"
    kept, revoked = {"kept": {"key": "sk-kept-0123456789"}}, {"revoked": {"key": "sk-revoked-0123456789"}}
    keys.write_text(json.dumps({"keys": kept | revoked}))
    with served(tmp_path, scripted(chat={}), "--api-key-file", keys) as server:

        def is_let_in(key):
            try:
                return bool(server.client.with_options(api_key=key).models.list().data)
            except openai.AuthenticationError:
                return False

        write_config(tmp_path, scripted(chat={"env": gate.start}))
        server.process.send_signal(signal.SIGHUP)
        wait_for(gate.arrivals)
        assert is_let_in("sk-revoked-0123456789")

        keys.write_text(json.dumps({"keys": kept}))
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: not is_let_in("sk-revoked-0123456789"))
        assert is_let_in("sk-kept-0123456789")
        assert sorted(server.states()) == ["ready", "starting"]


def test_a_change_that_arrives_during_start_up_is_not_overwritten(scripted, scripted_command, tmp_path):
    slow_vllm, answer = tmp_path / "slow-vllm", tmp_path / "answer"
    slow_vllm.write_text(f'#!/bin/sh\nuntil [ -e {answer} ]; do sleep 0.05; done\nexec {scripted_command} "$@"\n')
    slow_vllm.chmod(0o755)
    top = {"engines": {"vllm": {"command": str(slow_vllm)}}}
    with served(tmp_path, scripted(top, first={}), wait=False) as server:
        wait_for(lambda: server.get("/health")[0] == 200)
        with server.applying(tmp_path, scripted(top, second={})) as apply:
            wait_for(lambda: apply.process.poll() is not None or _is_connected(apply.process))
            answer.touch()
            expected = "second" if apply.exit_code() == 0 else "first"
        server.wait_until_ready()
        assert [replica["model"] for replica in server.replicas()] == [expected]
        assert server.ask(expected) == counted(4)


def test_a_url_models_limit_holds_through_a_change(scripted, gate, tmp_path):
    with _upstream() as url, ThreadPoolExecutor() as pool:
        outside = {"url": url, "max_ongoing_requests": 1}
        with served(tmp_path, scripted(outside=outside)) as server:
            try:
                answers = [pool.submit(server.ask, "outside", **gate.answer) for _ in range(2)]
                wait_for(lambda: gate.arrivals() and server.model("outside")["queued"])
                assert server.apply(tmp_path, scripted(outside={**outside, "aliases": ["gpt"]}))[0] == 0
                assert (len(gate.arrivals()), server.model("outside")["queued"]) == (1, 1)
            finally:
                gate.open()
            assert [answer.result() for answer in answers] == [counted(4)] * 2


def _is_connected(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).net_connections("tcp")


@contextmanager
def _upstream():
    port = free_port()
    words = [sys.executable, scripted_engine.__file__, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words) as engine:
        try:
            wait_for(lambda: psutil.Process(engine.pid).net_connections("tcp"))
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            engine.kill()
