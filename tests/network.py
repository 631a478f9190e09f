"""What the TCP tests put between a client and a server, or in a client's place."""

import contextlib
import os
import select
import socket
import threading

import msgpack
import zmq

from helpers import server_command


class Service:
    """A `rbserver serve --listen` that comes back on the same port."""

    def __init__(self, stack, folder, *flags, env=None):
        self._stack, self._flags = stack, ("--dir", folder, "--insecure", *flags)
        self.folder, self.address = folder, "tcp://127.0.0.1:0"
        self.start(env)

    def start(self, env=None):
        command = server_command(*self._flags, "--listen", self.address, env=env)
        self.process = self._stack.enter_context(command)
        self.address = self.process.stdout.readline().split("'")[1]

    def kill(self):
        self.process.kill()
        self.process.wait()


class Proxy:
    """Passes bytes on, until it is told to cut its connections, to refuse new ones, or to lose
    the answers (`deaf`) or the requests (`mute`)."""

    def __init__(self, stack, address, recording=False):
        self.record = bytearray() if recording else None
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.deaf = self.mute = self.refusing = False
        self._cutting, self._cut, self._open = False, threading.Event(), True
        thread = threading.Thread(target=self._run)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, self, "_open", False)

    def cut(self):
        self._cut.clear()
        self._cutting = True
        assert self._cut.wait(30)

    def _run(self):
        partner, to_server = {}, set()
        while self._open or partner:
            if self._cutting or not self._open:
                for end in partner:
                    end.close()
                partner, self._cutting, self.deaf, self.mute = {}, False, False, False
                self._cut.set()
            for end in select.select([self._listener, *partner], [], [], 0.005)[0]:
                if end is self._listener:
                    near, far = end.accept()[0], socket.socket()
                    if not self.refusing:  # Unconnected, both ends are closed below.
                        far.connect_ex(self._target)
                    partner |= {near: far, far: near}
                    to_server.add(far)
                    continue
                data = b""
                with contextlib.suppress(OSError, KeyError):
                    data = end.recv(1 << 16)
                    if self.record is not None:
                        self.record += data
                    if not (self.deaf if end in to_server else self.mute):
                        partner[end].sendall(data)
                if not data and end in partner:
                    partner.pop(other := partner.pop(end))
                    end.close()
                    other.close()


class Raw:
    """A client written from docs/protocol.md, with none of the project's code."""

    def __init__(self, stack, address, **options):
        self.socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        self.socket.linger, self.socket.rcvtimeo, self.socket.reconnect_ivl = 0, 30_000, -1
        for name, value in options.items():
            setattr(self.socket, name, value)
        self._ends = stack.enter_context(self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        stack.callback(self.socket.monitor, None, 0)
        self.socket.connect(address)
        self.seq, self.ticket = 0, None

    def send(self, op, *frames, **fields):
        self.seq += 1
        header = {"version": 1, "op": op, "seq": self.seq, "ticket": self.ticket, **fields}
        self.socket.send_multipart([msgpack.packb(header), *frames], zmq.DONTWAIT)

    def receive(self):
        while True:
            header, *frames = self.socket.recv_multipart()
            if "working" not in (reply := msgpack.unpackb(header)):
                self.ticket = reply.get("ticket", self.ticket)
                return reply, frames

    def call(self, op, *frames, **fields):
        self.send(op, *frames, **fields)
        return self.receive()

    def open(self):
        reply, _ = self.call("open", b"", writer=os.urandom(16), attempt=1, envs=0)
        assert "error" not in reply
        return self

    def is_cut(self, seconds=30):
        return bool(self._ends.poll(seconds * 1000))
