"""Traffic through the gateway, as the agent's watch on an engine sees it."""

from support.scripted_engine import counted
from support.serving import served


def test_a_long_prompt_is_no_stall(scripted, tmp_path):
    with served(tmp_path, scripted(chat={"timeouts": {"stall": "2s"}})) as server:
        answer = server.client.completions.create(model="chat", prompt="read for 4", max_tokens=1)
        assert answer.choices[0].text
        assert server.ask("chat") == counted(4)
        assert server.replicas()[0]["restarts"] == 0
