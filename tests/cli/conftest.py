import sys

import pytest

from tests.cli.support import build


@pytest.fixture(autouse=True)
def plain_process(monkeypatch):
    """The command adds the current folder to the import path, and must not see pytest's arguments."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lightning-swap"])


@pytest.fixture
def refusal(capsys):
    """Returns the message with which a command line is refused."""

    def run(*arguments, status=2, through=build):
        with pytest.raises(SystemExit) as stop:
            through(*arguments)
        message = capsys.readouterr().err
        assert stop.value.code == status
        assert "Traceback" not in message
        return message[message.index("error: ") :]

    return run
