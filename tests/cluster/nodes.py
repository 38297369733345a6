"""Machines made of namespaces: each has its own address, sshd, home, /tmp and /dev/shm."""

import shlex
import socket
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from helpers import ROOT, wait_until

NETWORK = "10.213.0"
START = """
set -e
mount --bind {root}/home /mnt/home && mount --bind {root}/passwd /etc/passwd
mount --bind /mnt/nfs /mnt/shared
# The node's own /tmp must not hide a checkout that lies there.
case {checkout} in /tmp/*)
  mkdir -p {root}{checkout} && mount --bind {checkout} {root}{checkout}
esac
mount --rbind {root}/tmp /tmp && mount -t tmpfs none /dev/shm && mount -t tmpfs none /run
mkdir /run/sshd && hostname {name}
until ip link set eth0 up 2>/dev/null; do sleep 0.05; done
ip link set lo up && ip address add {address}/24 dev eth0
exec {daemon}
"""


def run(*command):
    subprocess.run([*map(str, command)], check=True, capture_output=True)


@cache
def make_network():
    """It has no route to anywhere else. Only the nodes see /mnt/nfs as /mnt/shared."""
    run("mount", "-t", "tmpfs", "none", "/mnt")
    for folder in ("home", "nfs", "shared", "user/.ray"):
        Path("/mnt", folder).mkdir(parents=True)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/mnt/key")
    run("ip", "link", "add", "switch", "type", "bridge")
    run("ip", "address", "add", f"{NETWORK}.1/24", "dev", "switch")
    run("ip", "link", "set", "switch", "up")


class Node:
    daemon, port = "/usr/sbin/sshd -D -e -f {root}/sshd_config", 22

    def __init__(self, name, number, cores):
        self.name, self.address, self.root = name, f"{NETWORK}.{number}", Path("/mnt", name)
        self.boots = 0
        (self.root / "home").mkdir(parents=True)
        (self.root / "home" / ".bashrc").write_text(
            f"export RAY_OVERRIDE_RESOURCES='{{\"CPU\": {cores}}}'\n"
            # The environment may have another checkout installed.
            f"export PYTHONPATH={shlex.quote(str(ROOT))}\n"
        )
        (self.root / "passwd").write_text(
            "root:x:0:0::/mnt/home:/bin/bash\nsshd:x:999:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        (self.root / "sshd_config").write_text(
            "HostKey /mnt/key\nAuthorizedKeysFile /mnt/key.pub\nStrictModes no\nUsePAM no\n"
            "PasswordAuthentication no\nPidFile none\nLogLevel ERROR\n"
        )
        self.boot()

    def boot(self):
        self.boots += 1
        (self.root / "tmp").mkdir(exist_ok=True)
        daemon = self.daemon.format(**vars(self))
        script = START.format(**vars(self), daemon=daemon, checkout=shlex.quote(str(ROOT)))
        isolate = "unshare --net --mount --uts --pid --fork --kill-child --mount-proc"
        # The first shell is the node's process 1.
        self.process = subprocess.Popen(
            [*isolate.split(), "sh", "-c", '"$@"; exit', "-", "sh", "-c", script]
        )
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{self.process.pid}/ns/net").readlink() != own)
        self.link = f"{self.name}{self.boots}"
        peer = "peer", "name", "eth0", "netns", self.process.pid
        run("ip", "link", "add", self.link, "type", "veth", *peer)
        run("ip", "link", "set", self.link, "master", "switch", "up")
        run("ip", "neighbour", "flush", "all")
        wait_until(lambda: self.listens(self.port), seconds=60)

    def listens(self, port):
        with suppress(OSError), socket.create_connection((self.address, port), timeout=1):
            return True
        return False

    def pull_the_plug(self):
        """The cable goes first, so that no peer is told."""
        run("ip", "link", "delete", self.link)
        self.process.kill()
        self.process.wait()

    def commands(self):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def ssh(self, command):
        options = "-qi /mnt/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
        login = ["ssh", *options.split(), f"root@{self.address}", f". ~/.bashrc; {command}"]
        return subprocess.run(
            login, capture_output=True, text=True, timeout=240, stdin=subprocess.DEVNULL
        )
