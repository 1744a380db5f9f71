"""The planner's processes."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support import jobs
from support.serving import ROOT, is_alive, wait_for

from moorage.server.planners import Planners


@pytest.fixture(autouse=True)
def jobs_can_be_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)


@pytest.fixture
def planners():
    with closing(Planners()) as planners:
        yield planners


def pid_in(file):
    wait_for(file.exists)
    return int(file.read_text())


def test_a_process_is_used_again_even_after_a_job_that_raised(planners):
    planners.warm()
    pid = planners.run(jobs.Pid()).result()
    why = planners.run(jobs.Raises("a-secret")).result()
    assert why.startswith("KeyError at jobs.py")
    assert "a-secret" not in why
    assert planners.run(jobs.Pid()).result() == pid != os.getpid()


def test_a_hard_job_holds_up_no_other_and_dies_when_it_is_cancelled(planners, tmp_path):
    hard = planners.run(jobs.Spins(tmp_path / "pid"))
    spinning = pid_in(tmp_path / "pid")
    other = planners.run(jobs.Pid()).result()
    assert hard.cancel()
    wait_for(lambda: not is_alive(spinning))
    assert planners.run(jobs.Pid()).result() == other


def test_a_process_that_dies_fails_only_the_job_that_it_had(planners):
    assert planners.run(jobs.Dies()).result() == "The planner's process ended with code 7"
    idle = planners.run(jobs.Pid()).result()
    os.kill(idle, signal.SIGKILL)
    wait_for(lambda: os.waitid(os.P_PID, idle, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    assert is_alive(planners.run(jobs.Pid()).result())


def test_a_job_that_cannot_be_sent_is_answered(planners):
    assert planners.run(jobs.Raises(lambda: None)).result().startswith("The planner could not be started")


def test_an_idle_process_ends():
    with closing(Planners(idle_seconds=0.1)) as planners:
        pid = planners.run(jobs.Pid()).result()
        wait_for(lambda: not is_alive(pid))


def test_closing_ends_busy_and_idle_processes(planners, tmp_path):
    hard = planners.run(jobs.Spins(tmp_path / "pid"))
    pids = pid_in(tmp_path / "pid"), planners.run(jobs.Pid()).result()
    planners.close()
    assert not any(map(is_alive, pids))
    assert isinstance(hard.result(), str)


def test_a_busy_process_dies_with_a_server_that_is_killed_and_never_ran_its_script(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(
        "from pathlib import Path\n"
        "from support.jobs import Spins\n"
        "from moorage.server.planners import Planners\n"
        "print('ran', file=open('runs', 'a'), flush=True)\n"
        "Planners().run(Spins(Path('pid'))).result()\n"
    )
    with subprocess.Popen([sys.executable, script], cwd=tmp_path) as server:
        try:
            pid = pid_in(tmp_path / "pid")
        finally:
            server.kill()
    wait_for(lambda: not is_alive(pid))
    assert (tmp_path / "runs").read_text() == "ran\n"
