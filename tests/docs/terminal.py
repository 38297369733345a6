"""Runs the commands of a page as a reader would, with servers of our own for those it names."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

from helpers import started
from typer.main import get_command
from typer.testing import CliRunner

from orchestrator.cli.app import app

# The commands that are not run, as patterns for their start. test_pages.py still checks their
# options, targets, extras and files.
NOT_RUN = {
    r"aws |ray ": "It needs an AWS account. tests/cluster runs `ray up` onto nodes of its own.",
    r"(export \w+=\$\()?kubectl ": "It needs a Kubernetes cluster.",
    r".* --address \W?slurm": "It needs that site's partitions. tests/cluster has a real Slurm.",
    r"wandb login": "It needs an account, so W&B is used offline.",
    r"(\w+=\S+ )*make ": "It runs the tests themselves, a full-size search or a benchmark.",
    r"python benchmarks/": "A benchmark takes minutes or hours.",
    r"\S*pip install |python3? -m venv |\. \.venv/|git clone |cd orchestrator$": (
        "It installs the package, as test_install.py does."
    ),
    r"curl (.* )?(-\w*O|\| tar )|tar |mv \S+ photos$": (
        "It fetches a dataset, for which drawn photos stand in."
    ),
}
# These are left to bash. None of them reaches another machine, unless it is given a URL.
PROGRAMS = {"cat", "cp", "curl", "export", "head", "less", "ls", "mkdir", "openssl"}
_ORCHESTRATOR = re.compile(r"(?:python3? -m )?orchestrator (.*?)( [>|] .*| &)?")
_CLI = get_command(app)


def is_run(command):
    return not any(re.match(pattern, command) for pattern in NOT_RUN)


def can_run(command):
    """Says whether every program in the command, also in a pipe or in `$(...)`, is a known one."""
    arguments, redirection = split_orchestrator(command)
    for_bash = f"cat {redirection}" if arguments else command
    return set(re.findall(r"(?:^|[|;`]|\$\()\s*([^\s)]+)", for_bash)) <= PROGRAMS


def split_orchestrator(command):
    """Returns the arguments of an `orchestrator` command, and any pipe or redirection after it."""
    found = _ORCHESTRATOR.fullmatch(command)
    return (shlex.split(os.path.expandvars(found[1])), found[2] or "") if found else ([], "")


def parse(arguments):
    """Returns the values that the real command line makes of the arguments, or raises its error."""
    name, *rest = arguments
    return _CLI.commands[name].make_context(name, rest).params


class Terminal(ExitStack):
    """Keeps what one command leaves for the next. Closing it stops the servers."""

    def __init__(self, monkeypatch, start_cluster):
        super().__init__()
        self.monkeypatch, self.start_cluster = monkeypatch, start_cluster
        # For each place that the pages name, a pattern and what is used instead.
        self.stand_ins = {
            r"http://127\.0\.0\.1:5000": f"sqlite:///{Path.cwd()}/mlflow.db",
            r"/mnt/more": "more-photos",
        }

    def run(self, command):
        if not is_run(command):
            return
        assert can_run(command), "add its program to PROGRAMS, or the command to NOT_RUN"
        if " --address " in command:
            address, token, bucket = self.start_cluster()
            self.monkeypatch.setenv("RAY_AUTH_TOKEN", token)
            self.stand_ins |= {r"(?<=--address )\S+": address, r"s3://bucket": bucket}
        command = self.made_local(command)
        arguments, redirection = split_orchestrator(command)
        if arguments[:1] == ["serve"]:
            self._serve(arguments)
        elif arguments:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            print(result.output)
            assert result.exit_code == 0, result.stderr
            # A run finishes even if its tracker fails.
            assert "does not have all of this run" not in result.output
            self._bash(f"cat {redirection}", input=result.stdout)
        elif found := re.fullmatch(r"export (\w+)=.*", command):
            self.monkeypatch.setenv(found[1], self._bash(f'{command}; printf %s "${found[1]}"'))
        else:
            print(self._bash(re.sub("^curl", "curl --fail-with-body --noproxy '*'", command)))

    def made_local(self, text):
        """Puts the stand-ins into a command or a block, and refuses any other URL."""
        for pattern, ours in self.stand_ins.items():
            text = re.sub(pattern, ours, text)
        for url in re.findall(r"\w+://[^\s'\"]*", text):
            assert url.startswith(tuple(self.stand_ins.values())), f"{url} has no stand-in"
        assert not text.startswith("curl") or "://" in text, "curl needs a whole URL"
        return text

    def _serve(self, arguments):
        server = self.enter_context(started(*arguments, "--host", "127.0.0.1", "--port", 0))
        found = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())
        assert found, server.stderr.read()
        port = parse(arguments)["port"]
        self.stand_ins[rf"http://(127\.0\.0\.1|localhost|SERVER):{port}\b"] = found[0]

    def _bash(self, command, input=""):
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(shell, input=input, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
