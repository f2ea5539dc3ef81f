"""A socket that answers a client as a test's script says."""

import threading

import msgpack
import zmq

from shardfeed.protocol.wire.messages import encode

ALIVE = [encode("alive", 0, {})]


def no_answer(_):
    return []


def answer(request, kind, arrays=None, **body):
    """The frames of one message under the id of `request`."""
    return [encode(kind, request["id"], body, arrays), *(arrays or {}).values()]


def refusal(request, code, message="No."):
    return answer(request, "error", code=code, message=message)


class ScriptedDaemon:
    """`script` gets each request's header, and returns the messages to send back.

    With `beat`, `alive` goes out after that many seconds of silence.
    """

    def __init__(self, script, address="tcp://127.0.0.1:*", *, beat=None, secret_key=None):
        self._script, self._beat, self._stopping = script, beat, threading.Event()
        self.requests = []
        """Their headers, each with the `connection` that it came by."""
        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        if secret_key:
            self._router.curve_secretkey, self._router.curve_server = secret_key, True
        self._router.bind(address)
        self.endpoint = self._router.last_endpoint.decode()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def asked(self, kind):
        return [request for request in self.requests if request["type"] == kind]

    def close(self):
        self._stopping.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def _serve(self):
        connection = None
        while not self._stopping.is_set():
            if self._router.poll(1000 * (self._beat or 0.01)):
                connection, frame = self._router.recv_multipart()
                request = {**msgpack.unpackb(frame), "connection": connection}
                if request["type"] not in ("report", "credit"):
                    self.requests.append(request)
                    for frames in self._script(request):
                        self._router.send_multipart([connection, *frames])
            elif self._beat and connection:
                self._router.send_multipart([connection, *ALIVE])
