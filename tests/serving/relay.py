"""A network between a browser and a test's own server, which the test can cut."""

import socket
import threading
from contextlib import contextmanager, suppress


class Relay:
    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.connections, self.is_down = [], False
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                browser, _ = self.listener.accept()
                if self.is_down:
                    browser.close()
                    continue
                server = socket.create_connection(("127.0.0.1", port))
                self.connections += [browser, server]
                for ends in ((browser, server), (server, browser)):
                    threading.Thread(target=_forward, args=ends, daemon=True).start()

    @contextmanager
    def down(self):
        """Open connections break, and new ones are refused."""
        self.is_down = True
        while self.connections:
            _hang_up(self.connections.pop())
        try:
            yield
        finally:
            self.is_down = False

    def close(self):
        with self.down():
            _hang_up(self.listener)


def _forward(source, destination):
    with suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
    _hang_up(destination)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
