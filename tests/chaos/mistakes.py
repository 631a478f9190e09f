"""The rig for an operator's mistakes, made while a collector writes."""

import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from chaos.faults import Rig, wait_until
from rbclient import Closed, ReplayError, connect
from rbserver.wire.address import Address

CAPACITY = 1_000_000


class OperatorRig(Rig):
    CONFIG = ""

    def begin(self):
        self.home = Path(tempfile.mkdtemp())
        self.config = self.write_config("usual", CAPACITY, "saved")
        self.acknowledged, self.collector = 0, None
        self.start_server()
        self.collect()

    def write_config(self, name, capacity, snapshots):
        path = self.home / f"{name}.toml"
        path.write_text(
            f"tables.replay.capacity = {capacity}\n"
            f'snapshots = {{ dir = "{snapshots}", keep = 1, every = 0.5 }}'
        )
        return str(path)

    def collect(self):
        """Counts upwards until its server stops."""

        def run(rb):
            try:
                while True:
                    rb.add(self.acknowledged)
                    self.acknowledged += 1
                    time.sleep(0.001)
            except Closed:
                pass

        rb = connect(self.address, output="numpy")
        self.collector = threading.Thread(target=run, args=(rb,), daemon=True)
        self.collector.start()
        self.await_rows()

    def await_rows(self):
        before = self.acknowledged
        wait_until(lambda: self.acknowledged > before + 5, "the collector")

    def stop_server(self, server):
        server.terminate()
        self.counts["errors"] += server.wait() != 0

    def expect_refusal(self, config):
        command = [sys.executable, "-m", "rbserver", "serve", config, "--name", self.address]
        self.counts["errors"] += subprocess.run(command, capture_output=True).returncode != 1

    def start_other(self, config):
        usual, self.config = self.config, config
        self.start_server()
        self.config = usual

    def second_servers(self):
        self.expect_refusal(self.write_config("second", CAPACITY, "elsewhere"))

    def changed_configs(self):
        """After a kill, it is refused. After a stop, it restores a part and must keep the whole."""
        small = self.write_config("small", 3, "saved")
        self.server.send_signal(signal.SIGKILL)
        self.server.wait()
        self.expect_refusal(small)
        self.start_server()
        self.stop_server(self.server)
        self.collector.join()
        self.start_other(small)
        self.stop_server(self.server)
        self.start_server()
        self.collect()

    def removed_folders(self):
        """Somebody else then takes the name, and must not suffer from the first server's end."""
        first = self.server
        shutil.rmtree(Address.named(self.address).folder)
        self.await_rows()
        self.start_other(self.write_config("other", 3, "elsewhere"))
        with connect(self.address, output="numpy") as rb:
            rb.add(self.acknowledged)
            written = rb[:].tolist()
        self.stop_server(first)
        self.collector.join()
        try:
            self.counts["lost"] += (
                connect(self.address, output="numpy", timeout=5)[:].tolist() != written
            )
        except ReplayError:
            self.counts["lost"] += 1
        self.stop_server(self.server)
        self.start_server()
        self.collect()

    def fault(self):
        mistakes = [self.second_servers, self.changed_configs, self.removed_folders]
        turn = self.counts["faults"]
        mistake = mistakes[turn] if turn < len(mistakes) else self.random.choice(mistakes)
        time.sleep(self.random.random() * 0.6)
        mistake()
        self.counts[mistake.__name__] += 1

    def check(self):
        promised = self.acknowledged
        with connect(self.address, output="numpy") as rb:
            stored = rb[:]
        self.counts["lost"] += len(np.setdiff1d(np.arange(promised), stored))
        self.counts["twice"] += len(stored) - len(np.unique(stored))
        self.counts["rows_audited"] += promised

    def settle(self):
        self.await_rows()

    def end(self):
        self.stop_server(self.server)

    def finish(self):
        super().finish()
        shutil.rmtree(self.home)
