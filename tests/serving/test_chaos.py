from support.chaos import run_chaos


def test_no_request_is_lost_and_nothing_leaks_through_faults_and_changes(fake_cards, scripted_command, tmp_path):
    """A short form of benchmarks/chaos.py: each kind of fault once."""
    tally = run_chaos(fake_cards, scripted_command, tmp_path, seed=1, requests=300, faults=4, applies=1)
    assert (tally.broken, tally.leaked_processes, tally.leaked_leases) == ([], [], 0)
    assert tally.whole >= 300
