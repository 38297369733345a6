"""A real Slurm: its controller on this "login node", and two nodes that share only /mnt with it."""

import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from helpers import wait_until
from nodes import NETWORK, Node, make_network

FOLDER = Path("/mnt/slurm")
PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"
# It tracks processes without cgroups, which belong to the whole machine, and confines no job.
CONFIG = """
ClusterName=test
SlurmctldHost={host}({network}.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=60
NodeName=node1 NodeAddr={network}.21 CPUs=2
NodeName=node2 NodeAddr={network}.22 CPUs=2
PartitionName=DEFAULT Nodes=ALL PriorityTier=1
PartitionName=requeues Default=YES
PartitionName=cancels PreemptMode=CANCEL
PartitionName=warns PreemptMode=CANCEL GraceTime=60
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""


class ComputeNode(Node):
    daemon, port = "slurmd -D -N {name} >/dev/null 2>&1", 6818


def slurm(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, cwd=FOLDER)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextmanager
def _daemon(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def running_slurm():
    """Yields the nodes. SLURM_CONF must name slurm.conf in `FOLDER`."""
    make_network()
    (FOLDER / "state").mkdir(parents=True)
    host = socket.gethostname().partition(".")[0]
    config = CONFIG.format(host=host, network=NETWORK, folder=FOLDER)
    Path(os.environ["SLURM_CONF"]).write_text(config)
    (FOLDER / "munge.key").write_bytes(secrets.token_bytes(128))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={FOLDER}/munge.{suffix}" for option, suffix in files.items()]
    with ExitStack() as stack:
        stack.enter_context(_daemon("munged", "--foreground", "--force", *munge))
        wait_until((FOLDER / "munge.socket").exists, seconds=60)
        stack.enter_context(_daemon("slurmctld", "-D"))
        nodes = [ComputeNode(f"node{number}", 20 + number, cores=2) for number in (1, 2)]
        for node in nodes:
            stack.callback(node.pull_the_plug)
        idle = "sinfo", "--noheader", "--partition=urgent", "--format=%D %T"
        wait_until(lambda: slurm(*idle) == "2 idle", seconds=60)
        yield nodes
