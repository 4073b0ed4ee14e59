"""Fails any attempt to reach another machine. This folder is put on PYTHONPATH, so child processes obey it too."""

import socket
import sys


def _guard(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in (None, "", "127.0.0.1", "::1", "localhost", socket.gethostname()):
        raise AssertionError(f"tests stay on loopback, but something tried to reach {host}")


sys.addaudithook(_guard)
