"""What shards agree on: which of them holds a write, and the priority of new rows."""

import signal
import warnings

import numpy as np
import pytest

import rbserver.wire.payloads as payloads
from helpers import FORK, OPEN_PORT, cli, eventually, freeze
from network import Proxy, Raw, Service
from rbclient import NotAllowed, Prioritized, WithoutReplacement, connect

pytestmark = pytest.mark.filterwarnings("ignore:Shard", "error:Up to")


@pytest.fixture(autouse=True)
def far(monkeypatch):
    monkeypatch.setattr("rbserver.table.system.machine", lambda: "elsewhere")


class Pair:
    """Two shards, and a writer that reaches each through a proxy and has written row 0."""

    def __init__(self, cleanup, folder, *flags):
        services = [Service(cleanup, folder / name, "--capacity", 50, *flags) for name in "ab"]
        self.proxies = proxies = [Proxy(cleanup, service.address) for service in services]
        self.writer = connect([proxy.address for proxy in proxies], output="numpy")
        home = self.writer.extend({"t": np.array([0])})[0] % 2
        self.home, self.other, self.proxy = services[home], services[1 - home], proxies[home]

    def held(self):
        """By the writer's first shard, and by the other."""
        found = []
        for service in self.home, self.other:
            with connect(service.folder, output="numpy") as rb:
                rows = rb.view(sampler=WithoutReplacement()).batches(50) if len(rb) else ()
                found.append(sorted(t for batch in rows for t in batch["t"].tolist()))
        return found

    def write_in_doubt(self, lost="deaf", rows=(1, 2)):
        setattr(self.proxy, lost, True)
        self.proxy.refusing = True
        self.writer.extend({"t": np.array(rows)})

    def heal(self):
        self.proxy.cut()
        self.proxy.refusing = False


@pytest.fixture
def pair(cleanup, tmp_path):
    return lambda *flags: Pair(cleanup, tmp_path, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--keep", "reservoir")])
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("lost", ["deaf", "mute"])
def test_a_write_that_a_lost_shard_never_answered_ends_in_one_shard(pair, lost, restarts, flags):
    shards = pair(*flags)
    shards.write_in_doubt(lost)
    assert shards.held() == [[0, 1, 2] if lost == "deaf" else [0], [1, 2]]
    if restarts:
        shards.home.kill()
        shards.home.start()
    shards.heal()
    shards.writer.close()
    assert shards.held() == [[0], [1, 2]]


@pytest.mark.slow
def test_a_stopped_server_does_not_keep_the_write_that_it_finds_on_waking(pair):
    shards = pair()
    freeze(shards.home.process)
    shards.writer.extend({"t": np.array([1, 2])})
    shards.home.process.send_signal(signal.SIGCONT)
    lengths = set()
    eventually(lambda: lengths.add(len(shards.writer)) or 3 in lengths)
    assert lengths <= {2, 3} and shards.held() == [[0], [1, 2]]


@pytest.mark.slow
def test_a_handle_that_closes_before_its_shard_is_back_says_what_may_be_there_twice(pair):
    shards = pair()
    shards.write_in_doubt()
    with pytest.warns(UserWarning, match="Up to 2 rows may be in two shards.*still lost"):
        shards.writer.close()


@pytest.mark.slow
def test_a_server_that_cannot_retract_is_used_again_with_a_warning(pair, monkeypatch):
    header_of = payloads.header_of
    monkeypatch.setattr(payloads, "header_of", lambda given: header_of({**given, "revision": 0}))
    shards = pair("--alpha", 1)
    shards.write_in_doubt()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        shards.heal()
        eventually(lambda: len(shards.writer) == 5)
    assert "until its server is upgraded" in str(seen[0].message)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_a_long_write_into_a_full_table_that_keeps_rows_is_retracted_or_reported(pair, restarts):
    shards = pair("--keep", "reservoir")
    shards.writer.extend({"t": np.zeros(49, int)})
    shards.write_in_doubt(rows=np.arange(1, 201))
    assert sum(map(bool, shards.held()[0])) > 27
    if restarts:
        shards.home.kill()
        shards.home.start()
    with warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings("always", "Up to 200 rows")
        shards.heal()
        shards.writer.close()
    assert (any(shards.held()[0]), len(seen)) == (restarts, restarts)


@pytest.mark.slow
def test_a_load_that_may_have_brought_the_write_back_is_reported(pair, tmp_path):
    shards = pair()
    shards.write_in_doubt()
    with connect(shards.home.folder) as rb:
        rb.dumps(tmp_path / "saved")
        rb.loads(tmp_path / "saved")
    with pytest.warns(UserWarning, match="Up to 2 rows.*no longer tell"):
        shards.heal()
        shards.writer.close()


@pytest.mark.slow
def test_a_child_that_ends_without_closing_warns_too(pair, tmp_path):
    shards = pair()
    began, is_deaf = FORK.SimpleQueue(), FORK.Event()

    def collect():
        warnings.filterwarnings("always", "Up to")
        warnings.showwarning = lambda text, *_: (tmp_path / "said").write_text(str(text))
        began.put(shards.writer.extend({"t": np.array([1])})[0] % 2)
        is_deaf.wait()
        shards.writer.extend({"t": np.array([2, 3])})

    child = FORK.Process(target=collect)
    child.start()
    proxy = shards.proxies[began.get()]
    proxy.deaf = proxy.refusing = True
    is_deaf.set()
    child.join()
    assert "Up to 2 rows may be in two shards" in (tmp_path / "said").read_text()


def priorities_of(rb, **options):
    return rb.get_priority(rb.extend({"t": np.arange(2)}, **options)).round(3).tolist()


@pytest.mark.parametrize("way", ["address", "tcp_address"])
def test_new_rows_get_the_largest_priority_of_all_shards(serve, way):
    servers = [serve(capacity=50, alpha=0.5, **OPEN_PORT) for _ in range(2)]
    each = [connect(server.address, sampler=Prioritized(), output="numpy") for server in servers]
    both = connect([getattr(s, way) for s in servers], sampler=Prioritized(), output="numpy")
    assert priorities_of(both) == [1, 1]
    both.update_priority(both.sample(1, return_info=True)[1], [7])
    assert [priorities_of(rb) for rb in each] == [[7, 7]] * 2
    assert priorities_of(both, priority=[2, 9]) == [2, 9]
    assert [priorities_of(rb) for rb in each] == [[9, 9]] * 2
    both.clear()
    priorities_of(both, priority=0.5)
    assert [priorities_of(rb) for rb in each] == [[0.5, 0.5]] * 2


def test_a_priority_that_no_shard_holds_does_not_hide_a_smaller_one(serve, tmp_path):
    servers = [serve(capacity=2, alpha=0.5).address for _ in range(2)]
    both, *each = (connect(a, sampler=Prioritized(), output="numpy") for a in (servers, *servers))
    replaced = both.extend({"t": np.arange(2)}, return_info=True)[1]
    both.dumps(tmp_path / "saved")
    priorities_of(both)
    both.update_priority(replaced, [100, 100])
    for priority in 50, 20:
        both.update_priority(both.sample(1, return_info=True)[1], [priority])
        assert [priorities_of(rb) for rb in each] == [[priority] * 2] * 2
        both.loads(tmp_path / "saved")


def test_pipelined_writes_that_are_held_back_pass_their_priority_on(serve):
    settings = {"capacity": 50, "alpha": 0.5, "samples_per_insert": 1, "tolerance": 1}
    servers = [serve(**settings, **OPEN_PORT) for _ in range(2)]
    writer = connect([server.tcp_address for server in servers], pipeline=True)
    for priority in range(1, 6):
        writer.extend({"t": np.arange(2)}, priority=priority, timeout=0)
    each = [connect(server.address, sampler=Prioritized(), output="numpy") for server in servers]
    home, other = sorted(each, key=len, reverse=True)
    assert priorities_of(other) == [5, 5]
    home.sample(100)
    writer.close()


def test_a_write_succeeds_though_another_shard_refuses_the_writer(serve, tmp_path):
    cli("keygen", tmp_path / "keys")
    port = {"listen": "tcp://127.0.0.1:0", "keys": tmp_path / "keys"}
    near, far = serve(capacity=50, alpha=1), serve(capacity=50, alpha=1, **port)
    writer = connect([near.address, far.tcp_address], key=tmp_path / "keys/client.key")
    writer.extend({"t": np.arange(2)})
    listed = tmp_path / "keys/clients.toml"
    listed.write_text(listed.read_text().partition("\n[")[0])
    with pytest.raises(NotAllowed):
        eventually(lambda: len(writer) < 0)
    writer.extend({"t": np.arange(2)}, priority=5)
    assert len(connect(near.address)) == 4


def test_a_shard_that_comes_back_empty_is_given_it_before_the_next_write(serve, name):
    settings = {"capacity": 50, "alpha": 0.5}
    first, other = serve(name=name, **settings), serve(**settings, **OPEN_PORT)
    writer = connect([name, other.tcp_address], sampler=Prioritized(), output="numpy")
    priorities_of(writer, priority=8)
    first.stop()
    assert priorities_of(writer) == [8, 8]
    serve(name=name, **settings)
    eventually(lambda: writer.extend({"t": np.arange(1)})[0] % 2 == 0)
    alone = connect(name, sampler=Prioritized(), output="numpy")
    assert alone.get_priority([0]).round(3).tolist() == [8]


def test_the_largest_priority_cannot_be_made_infinite(serve, cleanup):
    raw = Raw(cleanup, serve(capacity=4, alpha=1, **OPEN_PORT).tcp_address).open()
    infinite = int(np.array(np.inf).view(np.uint64)) + 1
    assert "word" in raw.call("raise_max_priority", word=infinite)[0]["error"]
    assert raw.call("raise_max_priority", word=0)[0]["word"] == 0
    assert raw.call("retract", of=1)[0]["all"]
