# SPDX-License-Identifier: Apache-2.0
"""A machine of the cluster: a set of network, mount, PID and UTS namespaces.

The network namespace has a name, and its processes are found through it, so there are no PID files.
Killing the first process of the PID namespace ends all the others and drops their mounts.
"""

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from hack.testcluster import layout
from hack.testcluster.commands import ClusterError, run, wait_until

_PREFIX = f"{layout.NAME}-"
_INIT = "catatonit"
# The daemons are mostly idle, so Go's spinning threads and its collections would be much of their cost.
_GO_RUNTIME = {"GOMAXPROCS": "1", "GOGC": "300"}


@dataclass(frozen=True)
class Machine:
    name: str

    @property
    def namespace(self) -> str:
        return _PREFIX + self.name

    def boot(self) -> None:
        run("ip", "netns", "add", self.namespace)
        self.ip("link set lo up")
        self.power_on()

    def power_on(self) -> None:
        isolate = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        self._detach(_INIT, ["nsenter", f"--net=/run/netns/{self.namespace}", *isolate, _INIT, "-P"])
        wait_until(f"{self.name} is up", lambda: self.is_up)
        self.run("hostname", self.name)
        self.run("sysctl", "net.ipv4.ip_forward=1", "net.ipv4.conf.all.send_redirects=0")

    @property
    def is_up(self) -> bool:
        return bool(self._processes(_INIT))

    def ip(self, *commands: str) -> None:
        run("ip", "-netns", self.namespace, "-batch", "-", stdin="\n".join(commands) + "\n")

    @property
    def root(self) -> Path:
        """Where the host finds this machine's files, with its own mounts."""
        return Path(f"/proc/{self._init()}/root")

    def enter(self) -> list[str]:
        """Returns the prefix that makes a command run on this machine."""
        return ["nsenter", f"--target={self._init()}", "--mount", "--net", "--pid", "--uts"]

    def run(self, *command: object) -> str:
        return run(*self.enter(), *command)

    def start(self, *command: object, **flags: object) -> None:
        """Starts a daemon. A keyword `bind_address` becomes the flag `--bind-address`."""
        options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        self._detach(Path(str(command[0])).name, [*self.enter(), *map(str, command), *options])

    def stop(self, program: str) -> None:
        for pid in self._processes(program):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(f"{program} has ended on {self.name}", lambda: not self._processes(program))

    def restart(self, program: str, after_seconds: float = 0) -> None:
        """Kills a daemon, and starts it again with the same arguments."""
        command = Path(f"/proc/{self._processes(program)[0]}/cmdline").read_text().split("\0")[:-1]
        self.stop(program)
        time.sleep(after_seconds)
        self.start(*command)

    def power_off(self) -> None:
        """Kills every process at once. The network and the disk stay."""
        self.stop(_INIT)
        wait_until(f"{self.name} is down", lambda: not run("ip", "netns", "pids", self.namespace).strip())

    def destroy(self) -> None:
        self.power_off()
        run("ip", "netns", "delete", self.namespace)

    def _init(self) -> int:
        if not (init := self._processes(_INIT)):
            raise ClusterError(f"{self.name} is not running. Start the cluster with `hack/cluster up`.")
        return init[0]

    def _detach(self, log_name: str, command: list[str]) -> None:
        with (layout.LOGS / f"{self.name}-{log_name}.log").open("ab") as log:
            subprocess.run(
                ["setsid", "--fork", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": layout.PATH, **_GO_RUNTIME},
                check=True,
            )

    def _processes(self, program: str) -> list[int]:
        if self not in machines():
            return []
        found = []
        for pid in run("ip", "netns", "pids", self.namespace).split():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if Path("/proc", pid, "comm").read_text().strip() == program[:15]:  # all that Linux keeps
                    found.append(int(pid))
        return found


def machines() -> list[Machine]:
    paths = sorted(Path("/run/netns").glob(f"{_PREFIX}*"))
    return [Machine(path.name.removeprefix(_PREFIX)) for path in paths]


CONTROL = Machine("control")
