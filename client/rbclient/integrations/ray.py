"""Placing shards with Ray, which also finds and restarts them. No row passes through it."""

import contextlib
import dataclasses
import os
import secrets
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import ray
import zmq
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from typing_extensions import Self

import rbclient
from rbserver import values
from rbserver.errors import ArgumentError, ReplayError, StorageError, WaitTimeout
from rbserver.service import config as configs
from rbserver.service import handover, launch
from rbserver.service.sweeper import Sweeper
from rbserver.shards.members import MAX_SHARDS, PATIENCE_S, Locator
from rbserver.table import system
from rbserver.table.interface import WholeTable
from rbserver.wire import keys, messages
from rbserver.wire.address import Address, Endpoint, parse
from rbserver.wire.attach import attach

__all__ = ["Shards", "find", "serve"]

_START_S = 600.0  # A restore takes what it takes.
_ASK_S = 5.0
_WATCH_S = 0.1


class _Keys(NamedTuple):
    server_secret: bytes
    client: keys.ClientKey

    def __repr__(self) -> str:
        return "<the shards' keys>"


class _Place(NamedTuple):
    node: str
    local: str
    tcp: str
    pid: int
    machine: str


class _Keeper:
    """The actor. It runs one shard's server, and starts it again whenever it is killed."""

    def __init__(self, config: bytes, name: str, number: int, count: int, secrets: _Keys) -> None:
        self._count, self._key = count, secrets.client
        folder = Path(tempfile.mkdtemp(prefix="rbserver-keys-"))
        keys.write_server_keys(
            folder, secrets.server_secret, zmq.curve_public(secrets.client.secret)
        )
        self._config = _config_of_shard(handover.decode(config), name, number, folder)
        self._sweeper = Sweeper(self._config, folder)
        self._lock, self._stopped = threading.Lock(), False
        self._server: launch.Server | None = None
        self._failure: ReplayError | None = None
        self._start()
        threading.Thread(target=self._watch, daemon=True).start()

    def _start(self) -> None:
        try:
            self._server, self._failure = (
                launch.Server(self._config, _START_S, own_name=False),
                None,
            )
        except ReplayError as error:  # Perhaps only because the last one is still stopping.
            self._server, self._failure = None, error

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_S if self._server else 10 * _WATCH_S)
            with self._lock:
                status = self._server._exit_status() if self._server else 1
                if self._stopped or (status == 0 and self._config.exit_when_finished):
                    return
                if status is not None:
                    if self._server:
                        with contextlib.suppress(ReplayError):
                            self._server.stop()
                    self._start()

    def place(self) -> _Place | ReplayError:
        with self._lock:
            if self._server is None:
                return self._failure or StorageError("This shard has been stopped.")
            node = ray.get_runtime_context().get_node_id()
            return _Place(
                node,
                self._server.address,
                str(self._server.tcp_address),
                self._server.pid,
                system.machine(),
            )

    def describe(self) -> tuple[int, keys.ClientKey]:
        return self._count, self._key

    def stop(self) -> ReplayError | None:
        with self._lock:
            self._stopped, server, self._server = True, self._server, None
        try:
            if server:
                server.stop()
        except ReplayError as error:
            return error
        finally:
            self._sweeper.dismiss()
        return None


def _config_of_shard(
    config: configs.Config, name: str, number: int, folder: Path
) -> configs.Config:
    own, saved = f"shard-{number}", config.snapshots
    address = (
        Address.named(f"{name}-{own}")
        if config.address.name
        else Address.directory(config.address.folder / own)
    )
    listen = Endpoint(ray.util.get_node_ip_address(), 0)
    return dataclasses.replace(
        config,
        address=address,
        snapshots=saved and saved._replace(folder=os.path.join(saved.folder, own)),
        tcp=configs.Tcp(
            str(listen),
            str(folder),
            (),
            config.tcp.max_message if config.tcp else messages.DEFAULT_MAX_MESSAGE,
        ),
    )


class _ActorLocator(Locator):
    """Asks the actor only once its last place no longer answers, so a forked child needs no Ray."""

    def __init__(self, name: str, actor: Any, key: keys.ClientKey, place: _Place | None) -> None:
        self.name, self.actor, self.key, self.place = name, actor, key, place

    def attach(self, table: str | None, pipeline: bool) -> tuple[WholeTable, str]:
        if self.place:
            with contextlib.suppress(WaitTimeout):
                return self._attach_at(self.place, table, pipeline)
        try:
            place = (
                ray.get(self.actor.place.remote(), timeout=_ASK_S)
                if ray.is_initialized()
                else "Ray is not running"
            )
        except ray.exceptions.RayError as error:
            place = type(error).__name__
        if not isinstance(place, _Place):
            raise WaitTimeout(f"The actor {self.name!r} has no server ({place}). Look at its log.")
        self.place = place
        return self._attach_at(place, table, pipeline)

    def _attach_at(
        self, place: _Place, table: str | None, pipeline: bool
    ) -> tuple[WholeTable, str]:
        is_here = ray.is_initialized() and ray.get_runtime_context().get_node_id() == place.node
        # Under Ray Client, that is the head node's id, wherever this process runs.
        is_here &= place.machine == system.machine() and os.path.exists(
            Address.parse(place.local).tables
        )
        address = parse(place.local if is_here else place.tcp)
        return attach(address, table, self.key, pipeline, PATIENCE_S, PATIENCE_S)

    def __repr__(self) -> str:
        return f"the Ray actor {self.name!r}"


class Shards:
    """The servers that `serve` started. Give it to tasks and actors; it holds their key."""

    def __init__(self, name: str, locators: list[_ActorLocator]) -> None:
        #: What `find` takes.
        self.name = name
        self._locators = locators

    @property
    def actors(self) -> list[Any]:
        """Ray's handle of each shard's actor."""
        return [locator.actor for locator in self._locators]

    def connect(
        self, table: str | None = None, *, shard: int | None = None, **options: Any
    ) -> rbclient.ReplayBuffer:
        """As `rbclient.connect`, to every shard or to the one numbered `shard`."""
        locators: Any = self._locators
        if shard is not None:
            locators = [locators[values.whole("shard", shard, 0, len(locators) - 1)]]
        return rbclient.connect(locators, table, **options)

    def stop(self) -> None:
        """Stop the servers, after their last snapshots, and end the actors."""
        failures = []
        for stopping in [actor.stop.remote() for actor in self.actors]:
            with contextlib.suppress(ray.exceptions.RayActorError):
                failures.append(ray.get(stopping))
        for actor in self.actors:
            ray.kill(actor)
            _running.discard(actor)
        for failure in filter(None, failures):
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<{len(self._locators)} shards named {self.name!r}>"


_running: set[Any] = set()  # Ray ends an actor, even a named one, when its handles are dropped.


def _require_ray() -> None:
    if not ray.is_initialized():
        raise ArgumentError("Ray is not running in this process. Call ray.init() first.")


def serve(
    config: str | os.PathLike[str] | None = None, shards: int | None = None, **settings: Any
) -> Shards:
    """Start one server on each of `shards` nodes (by default, all), and wait until they are ready.

    `config` and `settings` are as for `rbserver.start`, and describe one shard. The actors end
    with this job.

    >>> collect = ray.remote(lambda replay: replay.connect(output="numpy").add({"reward": 1.0}))
    >>> with serve(capacity=1000, shards=2) as replay:
    ...     slots = ray.get([collect.remote(replay) for _ in range(4)])
    ...     len(replay.connect())
    4
    """
    _require_ray()
    system.require_kernels("Starting shards")
    for name in sorted(settings.keys() & {"listen", "keys", "insecure", "rights"}):
        raise ArgumentError(f"Ray's shards choose their own ports and keys. Leave out {name}.")
    if "max_message" in settings:
        settings |= {"listen": "tcp://*:0", "insecure": True}  # Each shard replaces both.
    run = secrets.token_hex(4)
    loaded = configs.load(config, settings, f"replay-{run}")
    name = loaded.address.name or loaded.address.folder.name
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted(
        (node["NodeID"] for node in ray.nodes() if node["Alive"]),
        key=lambda id_: (id_ != here, id_),
    )
    count = values.whole("shards", len(nodes) if shards is None else shards, 1, MAX_SHARDS)
    if count > len(nodes):
        raise ArgumentError(
            f"shards={count} needs as many nodes, and Ray has {len(nodes)}. Lower it, or add nodes."
        )
    (server_public, server_secret), (_, client_secret) = zmq.curve_keypair(), zmq.curve_keypair()
    made = _Keys(server_secret, keys.ClientKey(client_secret, server_public))
    # Ray places an actor that asks for no resource at random, whatever its strategy says.
    keeper: Any = ray.remote(num_cpus=0, memory=32 << 20, max_restarts=-1, max_task_retries=-1)(
        _Keeper
    )
    started = Shards(name, [])
    try:
        for number, node in enumerate(nodes[:count]):
            strategy = NodeAffinitySchedulingStrategy(node, soft=True)
            try:
                actor = keeper.options(
                    name=_actor_name(name, number), scheduling_strategy=strategy
                ).remote(handover.encode(loaded), f"ray-{run}", number, count, made)
            except ValueError as error:  # Newer releases of Ray give this a class of its own.
                if "already" not in str(error):
                    raise
                raise StorageError(
                    f"Shards named {name!r} are running already. Stop them, or find() them."
                ) from None
            started._locators.append(
                _ActorLocator(_actor_name(name, number), actor, made.client, None)
            )
        places = ray.get([actor.place.remote() for actor in started.actors])
        for locator, place in zip(started._locators, places, strict=True):
            if isinstance(place, ReplayError):
                raise place
            locator.place = place
    except BaseException:
        started.stop()
        raise
    _running.update(started.actors)
    return started


def _actor_name(name: str, number: int) -> str:
    return f"rbserver/{name}/{number}"


def find(name: str, namespace: str | None = None) -> Shards:
    """The shards that were served with this `name`, from anywhere in the cluster."""
    _require_ray()
    try:
        first = ray.get_actor(_actor_name(name, 0), namespace)  # Ray 2.40 needs it held.
        count, key = ray.get(first.describe.remote())
        names = [_actor_name(name, number) for number in range(count)]
        return Shards(
            name, [_ActorLocator(n, ray.get_actor(n, namespace), key, None) for n in names]
        )
    except ValueError:
        raise rbclient.NoSuchTable(
            f"No shards are named {values.show(name)} in this Ray namespace. Check both, or "
            "serve() them."
        ) from None
