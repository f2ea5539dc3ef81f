"""A client written from docs/4-reference/protocol.md alone."""

import msgpack
import zmq

START = {
    "epoch": 0,
    "round": 0,
    "step": 0,
    "snapshot": None,
    "block": 0,
    "offset": 0,
    "ledger": None,
}


def calibration_settings(batch_tokens=500):
    return {
        "kind": "calibration",
        "sets": ["v6"],
        "batch_tokens": batch_tokens,
        "seed": 0,
        "sort_window": 65_536,
        "pad_to_multiple": 1,
    }


class Wire:
    def __init__(self, endpoint, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in {"linger": 0, "rcvtimeo": 30_000, **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, request_id=1, **fields):
        self.socket.send(msgpack.packb({"v": 2, "type": kind, "id": request_id, **fields}))

    def receive(self, *, alive=False):
        while True:
            first, *frames = self.socket.recv_multipart()
            header = msgpack.unpackb(first)
            if alive or header["type"] != "alive":
                return header, frames

    def ask(self, kind, **fields):
        self.send(kind, **fields)
        return self.receive()[0]

    def resolve(self, settings=None, cursor=START, **more):
        fields = {"cursor": cursor, "rank": 0, "world_size": 1, **more}
        return self.ask("resolve", settings=settings or calibration_settings(), **fields)

    def subscribe(self, snapshot, credit, settings=None, cursor=START, **more):
        settings = settings or calibration_settings()
        fields = {"cursor": cursor, "rank": 0, "world_size": 1, **more}
        self.send("subscribe", settings=settings, snapshot=snapshot, credit=credit, **fields)
