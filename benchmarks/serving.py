"""Loads `serve` and two plain FastAPI apps with wrk, or watches the memory of `serve`."""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import psutil

RIVAL = Path(__file__).parent / "rivals" / "fastapi_app.py"
SCRIPT = """
local requests, turn = {}, 0
function init(files)
  for _, file in ipairs(files) do
    local body = io.open(file, "rb"):read("*a")
    table.insert(requests, wrk.format("POST", "/predict", {["Content-Type"] = "image/*"}, body))
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local failed = summary.errors.status + summary.errors.timeout + summary.errors.read
  local slowest = latency:percentile(99)
  print(string.format("= %d %d %d %d", summary.requests, summary.duration, slowest, failed))
end
"""


@contextmanager
def serving(run, kind):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ours = ["-m", "orchestrator", "serve", run, "--port", port]
    command = [sys.executable, *(ours if kind == "serve" else [RIVAL, run, port, kind])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/openapi.json"):
                    break
                time.sleep(0.2)
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def load(port, pictures, connections, seconds):
    """Return the requests that were answered, their rate, and the 99th percentile in ms."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(SCRIPT, file=script, flush=True)
        options = f"-t1 -c{connections} -d{seconds}s --timeout 30s -s {script.name}".split()
        command = ["wrk", *options, f"http://127.0.0.1:{port}", "--", *pictures]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    requests, microseconds, slowest, failed = map(int, re.search("= (.*)", output)[1].split())
    assert not failed, output
    return requests, requests / microseconds * 1e6, slowest / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("pictures", type=Path, help="A folder; 200 of its files are sent in turn.")
    parser.add_argument("--connections", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--memory", type=int, metavar="REQUESTS", help="Watch the memory instead.")
    arguments = parser.parse_args()
    files = sorted(each for each in arguments.pictures.rglob("*") if each.is_file())
    settings = files[:: max(1, len(files) // 200)], arguments.connections
    for kind in ["serve"] if arguments.memory else ["serve", "async", "threads"]:
        with serving(arguments.run, kind) as (port, process):
            answered = load(port, *settings, 3)[0]
            while answered < (arguments.memory or 0):
                answered += load(port, *settings, arguments.seconds)[0]
                print(f"{answered:,} requests: {process.memory_info().rss / 1e6:,.1f} MB")
            if not arguments.memory:
                _, rate, slowest = load(port, *settings, arguments.seconds)
                print(f"{kind}: {rate:,.1f} requests/s, 99th percentile {slowest:,.1f} ms")


if __name__ == "__main__":
    main()
