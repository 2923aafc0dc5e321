"""A real SLURM on this machine, in network and mount namespaces that nothing else can reach.

Its two nodes are two slurmd daemons. Two harmless devices stand for each one's GPUs.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.harness import ROOT

PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip"
NODES = "gpu09", "gpu10"
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
GresTypes=gpu
NodeName=gpu[09-10] Port=[6819-6820] CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return outcome


class Cluster:
    """Commands and jobs run in `cwd`."""

    def __init__(self, folder, stack):
        self.cwd, self._folder, self._stack, self._enter = folder, folder, stack, []
        self._environ = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
        }
        self._isolate()
        self._start_munge()
        self._start_slurm()

    def attempt(self, *words, **variables):
        words = [*self._enter, "env", f"--chdir={self.cwd}", *map(str, words)]
        environ = self._environ | variables
        return subprocess.run(
            words, env=environ, input="", capture_output=True, text=True, timeout=200
        )

    def run(self, *words, **variables):
        done = self.attempt(*words, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, *words, **variables):
        return self.run("sbatch", "--parsable", *words, **variables)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_until_idle(self):
        wait_until(lambda: not self.run("squeue", "--noheader"))

    def cancel_all(self):
        self.run("scancel", "--partition=all")
        self.wait_until_idle()

    def _isolate(self):
        holder = self._start("unshare", "--net", "--mount", "sleep", "infinity")
        wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        hosts = self._folder / "hosts"
        names = " ".join(["localhost", socket.gethostname(), *NODES])
        hosts.write_text(f"127.0.0.1 {names}\n::ffff:127.0.0.1 mapped\n")  # torch looks that up
        self.run("mount", "--bind", hosts, "/etc/hosts")
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo fails

    def _start_munge(self):
        key, socket_file = self._folder / "munge.key", self._folder / "munge.sock"
        self.run("mungekey", "--create", f"--keyfile={key}")
        files = [f"--{kind}-file={self._folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munged", "--foreground", f"--socket={socket_file}", *files)
        wait_until(socket_file.exists, seconds=20)

    def _start_slurm(self):
        folder = self._folder
        for name in "state", *(f"spool-{node}" for node in NODES):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        self._start("slurmctld", "-D")
        for node in NODES:
            self._start("slurmd", "-D", "-N", node)
        wait_until(lambda: self.attempt("sinfo", "-h", "-o%D %t").stdout == "2 idle\n", seconds=30)

    def _start(self, *words):
        with (self._folder / "daemons.log").open("a") as log:
            daemon = subprocess.Popen(
                [*self._enter, *words], env=self._environ, stdout=log, stderr=log
            )
        self._stack.enter_context(daemon)
        self._stack.callback(daemon.terminate)
        return daemon


@contextlib.contextmanager
def running_cluster(folder):
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, stack)
