"""Child processes."""

import signal

from engine.ipc.launching import launch


def test_a_child_that_crashes_says_why_and_where(tmp_path, monkeypatch, capfd):
    (tmp_path / "crashing.py").write_text("import signal\nsignal.raise_signal(signal.SIGBUS)\n")
    monkeypatch.syspath_prepend(tmp_path)
    process, connection = launch("crashing", cwd=str(tmp_path))
    with connection:
        assert process.wait(30) == -signal.SIGBUS
    log = capfd.readouterr().err
    assert "Bus error" in log and 'crashing.py", line 2' in log
