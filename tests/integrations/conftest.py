import socket

import pytest


@pytest.fixture(autouse=True)
def forbid_network(monkeypatch):
    """Block and report each attempt, also one whose error the library suppresses."""
    attempts = []

    def refuse_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError("the tests must not use the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse_connection)
    monkeypatch.setattr(socket.socket, "connect", refuse_connection)
    yield
    assert not attempts
