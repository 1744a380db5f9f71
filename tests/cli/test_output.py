from support.serving import moorage, tiny_model, write_config


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    config = write_config(tmp_path, {"models": {"caf\xe9": {"model": tiny_model(tmp_path)}}})
    done = moorage("plan", config, "--gpus", "H100", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert r"caf\xe9" in done.stdout
