"""Runs a command and reports what it did to the network. Meant for a loopback-only namespace."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ASK_RAY = "import sys, ray._raylet as r; r.GcsClient(sys.argv[1]).internal_kv_get(b'x', timeout=5)"


def attempts_to_leave():
    """The kernel counts every packet or connection without a route, and every DNS query that
    found no resolver on loopback."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0] + name: int(value)
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names[1:], values[1:], strict=True)
    }
    with suppress(FileNotFoundError):
        pairs = map(str.split, Path("/proc/net/snmp6").read_text().splitlines())
        counters |= {name: int(value) for name, value in pairs}
    names = ("Ip:OutNoRoutes", "Udp:NoPorts", "Ip6OutNoRoutes", "Udp6NoPorts")
    return sum(counters.get(name, 0) for name in names)


def processes_in_namespace():
    ours = Path("/proc/self/ns/net").readlink()
    for process in psutil.process_iter():
        with suppress(OSError):
            if (
                process.pid != os.getpid()
                and Path(f"/proc/{process.pid}/ns/net").readlink() == ours
            ):
                yield process


def ask_with_tokens(server):
    """Asks Ray's head a question with its own token and with a wrong one."""
    (port,) = (each.laddr.port for each in server.net_connections() if each.status == "LISTEN")
    command = [sys.executable, "-c", ASK_RAY, f"127.0.0.1:{port}"]
    theirs = server.environ()
    return [
        subprocess.run(command, env=theirs | change, capture_output=True, text=True)
        for change in ({}, {"RAY_AUTH_TOKEN": "wrong"})
    ], theirs["RAY_AUTH_TOKEN"]


def main():
    assert [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]
    report, listeners = {}, set()
    with subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            sockets = psutil.net_connections()
            listeners |= {each.laddr.ip for each in sockets if each.status == "LISTEN"}
            with suppress(psutil.Error):
                running = {process.name(): process for process in processes_in_namespace()}
                if "token" not in report and "raylet" in running:
                    (right, wrong), report["token"] = ask_with_tokens(running["gcs_server"])
                    report["right_token"], report["wrong_token"] = right.returncode, wrong.stderr
            time.sleep(0.1)
    report |= {
        "status": command.returncode,
        "listeners": sorted(listeners),
        "left_behind": [process.cmdline() for process in processes_in_namespace()],
        "attempts": attempts_to_leave(),
    }
    # The counters do notice. This only looks up a route, for an address kept for documentation.
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as control:
        control.connect(("192.0.2.1", 9))
    report["control"] = attempts_to_leave() - report["attempts"]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
