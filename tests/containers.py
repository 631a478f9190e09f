"""Enough of a container engine, out of Linux namespaces, to run docker/ without Docker.

Every base image is this machine's own root, under an overlay that takes all the writes.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import site
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from helpers import QUICK_BUILD, ROOT

# The worker's two large downloads are replaced by what this machine has, unless this is set.
EVERY_STEP = bool(os.environ.get("RB_EVERY_BUILD_STEP"))


def run(command):
    subprocess.run(command.split(), check=True)


@dataclass(frozen=True)
class Image:
    layers: tuple  # Newest first.
    env: dict
    workdir: str = "/"
    user: str = "0:0"


class Engine:
    def __init__(self, stack):
        self.stack = stack
        self.folder = Path("/dev/shm", f"engine-{secrets.token_hex(4)}")  # Not on the root's disk.
        self.folder.mkdir()
        stack.callback(shutil.rmtree, self.folder)
        self.hosts = {}
        self._hub = None

    def directory(self):
        (path := self.folder / secrets.token_hex(4)).mkdir()
        return path

    def command(self, image, layer, arguments, mounts=(), network=(), confined=False):
        """Runs `arguments` as PID 1 of new namespaces, with its writes going to `layer`."""
        root, (user, group) = self.directory(), image.user.split(":")
        lower = ":".join(map(str, (*image.layers, "/")))
        work = self.directory()
        steps = [
            f"mount -t overlay o -o lowerdir={lower},upperdir={layer},workdir={work} {root}",
            f"mount -t proc proc {root}/proc",
            f"mount --bind /dev {root}/dev",
            f"mount -t tmpfs -o size=64m shm {root}/dev/shm",
        ]
        for source, target, read_only in mounts:
            steps.append(f"mkdir -p {root}{target}")
            steps.append(f"mount --bind {'-o ro' * read_only} {source} {root}{target}")
        drop = ["--no-new-privs", "--bounding-set=-all", "--inh-caps=-all"] * confined
        inside = [
            *("chroot", root, "setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"),
            *("--pdeathsig=KILL", *drop, "env", "-i", "-C", image.workdir),
            *(f"{name}={value}" for name, value in image.env.items()),
            *arguments,
        ]
        steps.append(f"exec {shlex.join(map(str, inside))}")
        namespaces = ["unshare", "--mount", "--pid", "--ipc", "--uts", "--fork", "--kill-child"]
        return [*network, *namespaces, "sh", "-ec", "\n".join(steps)]

    def shell(self, image, script, mounts=(), **env):
        """The image that results from running `script` in it."""
        layer, wider = self.directory(), replace(image, env={**env, **image.env})
        command = self.command(wider, layer, ["sh", "-ec", script], mounts)
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        return replace(image, layers=(layer, *image.layers))

    def _python_image(self):
        python = Path(sys.executable).resolve()
        path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        reachable = shlex.join(map(str, python.parents))
        script = f"""
            chmod o+x {reachable}; cd /usr/local/bin; rm -rf python /opt/venv
            printf '#!/bin/sh\\nexec {python} "$@"' > python; chmod +x python
        """
        return self.shell(Image((), {"PATH": path}), script)

    def _context(self, dockerfile):
        """The files that the .dockerignore lets through."""
        context = self.directory()
        for line in Path(f"{dockerfile}.dockerignore").read_text().splitlines():
            if line.startswith("!"):
                command = ["cp", "-r", "--parents", line[1:], context]
                subprocess.run(command, cwd=ROOT, check=True)
        return context

    def build(self, dockerfile):
        """Follow the Dockerfile, and return its stages by name."""
        text = re.sub(r"(?m)^#.*$|\\\n", "", dockerfile.read_text())
        context, python, stages, name = self._context(dockerfile), self._python_image(), {}, None
        host = {k: v for k, v in os.environ.items() if re.search("(?i)^pip_|proxy|^home$|cert", k)}
        if not EVERY_STEP:
            host["SKBUILD_CMAKE_DEFINE"] = QUICK_BUILD
        for word, rest in (line.split(None, 1) for line in text.splitlines() if line.strip()):
            image = stages.get(name)
            if word == "FROM":
                base, _, name = rest.split()
                image = python if base.startswith("python:") else stages[base]
            elif word == "ENV":
                pairs = rest.replace("$PATH", image.env["PATH"]).split()
                image = replace(image, env=image.env | dict(pair.split("=") for pair in pairs))
            elif word == "WORKDIR":
                image = replace(self.shell(image, f"mkdir -p {rest}"), workdir=rest)
            elif word == "USER":
                image = replace(image, user=rest)
            elif word == "COPY":
                image = self._copy(image, rest.split(), context, stages)
            elif word == "RUN":
                image = self._run_step(image, rest, host)
            else:
                assert word in ("CMD", "HEALTHCHECK")
            stages[name] = image
        return stages

    def _copy(self, image, words, source, stages):
        if words[0].startswith("--from="):
            source = stages[words.pop(0).removeprefix("--from=")].layers[0]
        *names, target = words
        script = []
        for name in names:
            if (source / name.lstrip("/")).is_dir():
                script.append(f"mkdir -p {target}; cp -r /mnt/{name}/. {target}")
            else:
                script.append(f"cp /mnt/{name} {target}")
        return self.shell(image, "\n".join(script), [(source, "/mnt", True)])

    def _run_step(self, image, script, host):
        if not EVERY_STEP and script.startswith("apt-get"):
            script = "g++ --version"
        if not EVERY_STEP and "requirements.txt" in script:
            where = "$(python -c 'import site; print(site.getsitepackages()[0])')"
            packages = site.getsitepackages()[0]
            borrow = f"chmod o+x {shlex.join(map(str, Path(packages).parents))}"
            script = f"{borrow}; echo {packages} > {where}/host.pth; {script}"
        return self.shell(image, script, **host)

    def volume(self, options, image, target):
        """As in Docker, it has the owner and mode of the image's folder, unless it is tmpfs."""
        path = self.directory()
        if options:
            run(f"mount -t {options['type']} -o {options['o']} {options['device']} {path}")
            self.stack.callback(run, f"umount {path}")
        else:
            like = next(
                Path(f"{layer}{target}")
                for layer in image.layers
                if os.path.exists(f"{layer}{target}")
            )
            shutil.copystat(like, path)
            os.chown(path, like.stat().st_uid, like.stat().st_gid)
        return path

    def _namespace(self):
        run(f"ip netns add {(name := f'rb-{secrets.token_hex(4)}')}")
        self.stack.callback(run, f"ip netns del {name}")
        return name

    def network(self, host):
        """A command prefix for a network namespace of its own, joined to the others if `host`."""
        name = self._namespace()
        if host:
            if not self._hub:
                self._hub = self._namespace()
                run(f"ip -n {self._hub} link add hub up type bridge")
            number = len(self.hosts) + 1
            self.hosts[host] = f"10.78.0.{number}"
            pair = f"p{number} up master hub type veth peer eth0 netns {name}"
            run(f"ip -n {self._hub} link add {pair}")
            run(f"ip -n {name} address add {self.hosts[host]}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
        return ["ip", "netns", "exec", name]


class Container:
    def __init__(self, engine, name, service, image, volumes):
        self.name, self.service, self._engine = name, service, engine
        env = {**image.env, "HOME": "/home/replay", **service.get("environment", {})}
        self._image, self._layer = replace(image, env=env), engine.directory()
        self._mounts = [
            (volumes[mount["source"]], mount["target"], mount.get("read_only", False))
            for mount in service["volumes"]
        ]
        self._network = engine.network(service.get("network_mode") != "none" and name)
        self.log = engine.directory() / "log"
        self.process, self.restarts = None, 0
        engine.stack.callback(self.kill)

    def _command(self, layer, arguments):
        return self._engine.command(
            self._image, layer, arguments, self._mounts, self._network, True
        )

    def start(self):
        (self._layer / "etc").mkdir(exist_ok=True)
        hosts = "".join(f"{address} {name}\n" for name, address in self._engine.hosts.items())
        (self._layer / "etc/hosts").write_text(hosts)
        with self.log.open("a") as log:
            command = self._command(self._layer, self.service["command"])
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def execute(self, *arguments):
        command = self._command(self._engine.directory(), arguments)
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def meets(self, condition):
        if self.process and condition == "service_healthy":
            return self.execute(*self.service["healthcheck"]["test"][1:]).returncode == 0
        return self.process and self.process.poll() == 0

    def inner_pid(self):
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def kill(self):
        if self.process and self.process.poll() is None:
            os.kill(self.inner_pid(), signal.SIGKILL)
            self.process.wait()


class Project:
    """A compose file's containers. `step` starts and restarts them as its rules say."""

    def __init__(self, engine, config, scale):
        services, self.containers, volumes = config["services"], [], {}
        (dockerfile,) = {
            Path(s["build"]["context"], s["build"]["dockerfile"]) for s in services.values()
        }
        self.images = engine.build(dockerfile)
        for name, service in services.items():
            image = self.images[service["build"]["target"]]
            for mount in service["volumes"]:
                if (source := mount["source"]) not in volumes:
                    options = config["volumes"][source].get("driver_opts")
                    volumes[source] = engine.volume(options, image, mount["target"])
            for _ in range(scale.get(name, 1)):
                self.containers.append(Container(engine, name, service, image, volumes))
        self.volumes = volumes

    def __getitem__(self, name):
        return next(container for container in self.containers if container.name == name)

    def step(self):
        """Returns whether everything has ended."""
        met = {}
        for container in self.containers:
            if container.process is None:
                needs = [
                    (n, d["condition"]) for n, d in container.service.get("depends_on", {}).items()
                ]
                for name, condition in set(needs) - set(met):
                    met[name, condition] = self[name].meets(condition)
                if all(met[need] for need in needs):
                    container.start()
            elif container.process.poll() and "on-failure" in container.service.get("restart", ""):
                container.restarts += 1
                assert container.restarts <= 5, container.log.read_text()
                container.start()
        return all(c.process and c.process.poll() == 0 for c in self.containers)


def compose_config(program, *arguments, **env):
    command = [*program, "-f", ROOT / "docker/compose.yaml", *arguments, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env={**os.environ, **env}))
