"""A relay in front of the real store, which can slow its requests down or hold chosen ones.

A rollout cannot get past a request that is held. So a fault lands in the step that sent it,
however fast or busy the machine is.
"""

import queue
import re
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

_REQUEST_LINE = re.compile(rb"([A-Z]+) (/\S*) HTTP/1\.1\r\n")
_LONGEST_HOLD_SECONDS = 180


@dataclass
class Request:
    method: str
    path: str
    from_triton: bool
    sender: tuple
    """The address of the connection's other end."""
    dropped: bool = False
    decided: threading.Event = field(default_factory=threading.Event)

    def release(self):
        self.decided.set()

    def drop(self):
        """The store never sees it."""
        self.dropped = True
        self.decided.set()


class Hold:
    def __init__(self, matches):
        self.matches = matches
        self.caught = []
        self._arrivals = queue.Queue()

    def catch(self, request):
        self.caught.append(request)
        self._arrivals.put(request)

    def next(self):
        return self._arrivals.get(timeout=_LONGEST_HOLD_SECONDS)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host, store_port):
        super().__init__((host, 0), _Connection)
        self.store_address = (host, store_port)
        self._holds = []
        self._delay = None
        self._deciding = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextmanager
    def holding(self, matches):
        """`matches` sees the requests one at a time. What is still held at the end goes on."""
        hold = Hold(matches)
        with self._deciding:
            self._holds.append(hold)
        try:
            yield hold
        finally:
            with self._deciding:
                self._holds.remove(hold)
            for request in hold.caught:
                request.release()

    @contextmanager
    def delaying(self, seconds):
        """`seconds` gets each request."""
        self._delay = seconds
        try:
            yield
        finally:
            self._delay = None

    def admits(self, request):
        with self._deciding:
            delay = self._delay
            seconds = delay(request) if delay else 0
            if hold := next((each for each in self._holds if each.matches(request)), None):
                hold.catch(request)
        if hold:
            request.decided.wait(_LONGEST_HOLD_SECONDS)
        time.sleep(seconds)
        return not request.dropped


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        with suppress(OSError), socket.create_connection(self.server.store_address) as store:
            for each in (client, store):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=_forward, args=(store, client), daemon=True)
            answers.start()
            _forward(client, store, self._admits)
            answers.join()

    def _admits(self, data):
        # No S3 client sends a request before it has the last one's answer, so each starts a read.
        if not (line := _REQUEST_LINE.match(data)):
            return True
        method, path, from_triton = line[1].decode(), line[2].decode(), b"aws-sdk-cpp" in data
        return self.server.admits(Request(method, path, from_triton, self.client_address))


def _forward(source, sink, admits=lambda data: True):
    with suppress(OSError):
        while (data := source.recv(2**16)) and admits(data):
            sink.sendall(data)
    for each in (source, sink):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
