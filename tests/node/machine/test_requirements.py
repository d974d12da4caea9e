import pytest

from tests.node.machine import __main__ as command
from tests.node.machine import requirements

FLAWS = {
    "is not root": lambda patch, _: patch.setattr("os.geteuid", lambda: 1000),
    "needs cgroup v1": lambda patch, empty: patch.setattr(requirements, "CGROUPS", empty),
    "not on PATH: apt-get": lambda patch, empty: patch.setenv("PATH", str(empty)),
    "would hide /var/lib/ci": lambda patch, _: patch.setenv("XDG_CACHE_HOME", "/var/lib/ci"),
}


@pytest.mark.parametrize("reason", FLAWS)
def test_an_unfit_machine_fails_with_the_reason(monkeypatch, tmp_path, capsys, reason):
    FLAWS[reason](monkeypatch, tmp_path)

    assert command.main([]) == 1

    said = capsys.readouterr().err
    assert "NO TEST HAS RUN" in said
    assert reason in said
