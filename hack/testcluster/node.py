# SPDX-License-Identifier: Apache-2.0
"""A worker machine: containerd, a kubelet and kube-proxy."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from hack.testcluster import layout
from hack.testcluster.commands import ClusterError, run, succeeds, wait_until
from hack.testcluster.machine import CONTROL, Machine, machines

PAUSE_IMAGE = "localhost/pause:dev"
# A kubelet sets these for the whole kernel when it starts, so each one is given copies to write to.
_KERNEL_SETTINGS = [
    *("kernel/keys/root_maxbytes", "kernel/keys/root_maxkeys", "kernel/panic"),
    *("kernel/panic_on_oops", "vm/overcommit_memory", "vm/panic_on_oom"),
]
_CONTAINERD_CONFIG = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
device_ownership_from_security_context = true
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "{pause}"

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{folder}/cni"
"""


@dataclass(frozen=True)
class Node:
    number: int

    @classmethod
    def named(cls, name: str) -> "Node":
        for node in nodes():
            if node.machine.name == name:
                return node
        raise ClusterError(f"The cluster has no node named {name}.")

    @property
    def machine(self) -> Machine:
        return Machine(f"node{self.number}")

    @property
    def folder(self) -> Path:
        return layout.STATE / self.machine.name

    @property
    def containerd_folder(self) -> Path:
        return self.folder / "var/lib/containerd"

    def start(self) -> None:
        self.machine.boot()
        self._connect()
        self._start_daemons()

    def power_off(self) -> None:
        self.machine.power_off()
        self._remove_cgroups()

    def _remove_cgroups(self) -> None:
        remove = ("-depth", "-type", "d", "-delete")
        wait_until(
            f"the cgroups of {self.machine.name} are empty",
            lambda: all(succeeds("find", path, *remove) for path in self._cgroups() if path.exists()),
        )

    def power_on(self) -> None:
        """Starts the node again, with an empty /run as after any reboot."""
        self.machine.power_on()
        self._start_daemons()

    def _start_daemons(self) -> None:
        self._isolate_files()
        self._start_containerd()
        self.start_kubelet()
        self.machine.start(
            "kube-proxy",
            kubeconfig=layout.KUBECONFIG,
            cluster_cidr=layout.POD_NETWORK,
            proxy_mode="iptables",
            conntrack_max_per_core=0,
            oom_score_adj=0,
        )

    def start_kubelet(self) -> None:
        for cgroup in self._cgroups():
            cgroup.mkdir(exist_ok=True)
            _inherit_controllers(cgroup)
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(layout.CA)}},
            "cgroupRoot": f"/{self.machine.namespace}",
            "clusterDNS": [layout.CONTROL_IP],
            "clusterDomain": "cluster.local",
            "evictionHard": {"memory.available": "64Mi"},
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,  # No registry could bring an image back.
            "nodeLeaseDurationSeconds": 20,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "syncFrequency": "10s",
            "tlsCertFile": str(layout.CERTIFICATE),
            "tlsPrivateKeyFile": str(layout.KEY),
            "volumePluginDir": str(self.folder / "flex"),
        }
        path = self.folder / "kubelet.json"
        path.write_text(json.dumps(config))
        self.machine.start(
            "kubelet", config=path, kubeconfig=layout.KUBECONFIG, node_ip=layout.node_ip(self.number)
        )

    def stop_kubelet(self) -> None:
        self.machine.stop("kubelet")

    def load_image(self, archive: Path) -> None:
        self.machine.run("ctr", "--namespace=k8s.io", "images", "import", archive)

    def advertise(self, resource: str, count: int) -> None:
        """Adds devices that the scheduler counts, but that never appear in a pod. No kubelet needs to run.

        The kubelet would copy the capacity to `allocatable` itself, but up to ten seconds later.
        """
        devices = {resource: str(count)}
        status = {"capacity": devices, "allocatable": devices}
        patch = ("--subresource=status", "--type=merge", "--patch", json.dumps({"status": status}))
        run("kubectl", "patch", "node", self.machine.name, *patch)

    def plug_in(self, resource: str, inventory: dict[str, list[str]]) -> None:
        """Offers real devices through a device plugin, until the kubelet next starts."""
        plugin = Path(__file__).with_name("device_plugin.py")
        self.machine.start(Path(sys.executable), plugin, resource=resource, inventory=json.dumps(inventory))
        count = len(inventory["cards"])
        allocatable = "jsonpath={.status.allocatable." + resource.replace(".", r"\.") + f"}}={count}"
        run("kubectl", "wait", f"node/{self.machine.name}", "--for", allocatable, "--timeout=90s")

    def withdraw(self, resource: str) -> None:
        """Zeroes the devices, as a kubelet does that starts before its plugin."""
        self.advertise(resource, 0)

    def destroy(self) -> None:
        self.machine.destroy()
        self._remove_cgroups()

    def _cgroups(self) -> list[Path]:
        mounts = run("findmnt", "--list", "--noheadings", "--types=cgroup,cgroup2", "--output=TARGET")
        return [Path(mount, self.machine.namespace) for mount in mounts.split()]

    def _connect(self) -> None:
        name = self.machine.name
        address = layout.node_ip(self.number)
        CONTROL.ip(
            f"link add {name} type veth peer name eth0 netns {self.machine.namespace}",
            f"link set {name} master nodes up",
            f"route add {layout.node_pod_network(self.number)} via {address}",
        )
        self.machine.ip(
            f"address add {address}/24 dev eth0",
            "link set eth0 up",
            f"route add {layout.NETWORK} via {layout.CONTROL_IP}",
            f"route add {layout.SERVICE_NETWORK} dev eth0",
        )
        self.machine.run("sysctl", "net.bridge.bridge-nf-call-iptables=1")

    def _isolate_files(self) -> None:
        self.machine.run("mount", "--types=tmpfs", "run", "/run")
        for target in ("var/lib", "var/log"):
            (self.folder / target).mkdir(parents=True, exist_ok=True)
            self.machine.run("mount", "--bind", self.folder / target, f"/{target}")
        for setting in _KERNEL_SETTINGS:
            original = Path("/proc/sys", setting)
            copy = self.folder / setting.replace("/", ".")
            copy.write_text(original.read_text())
            self.machine.run("mount", "--bind", copy, original)
        self.machine.run("mount", "--make-rshared", "/")

    def _start_containerd(self) -> None:
        addresses = {"subnet": layout.node_pod_network(self.number), "routes": [{"dst": layout.NETWORK}]}
        bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True}
        plugins = [{**bridge, "ipam": {"type": "host-local", **addresses}}]
        (self.folder / "cni").mkdir(exist_ok=True)
        (self.folder / "cni/pods.conflist").write_text(
            json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins})
        )
        config = self.folder / "containerd.toml"
        config.write_text(
            _CONTAINERD_CONFIG.format(pause=PAUSE_IMAGE, plugins=layout.TOOLS / "lib/cni", folder=self.folder)
        )
        self.machine.start("containerd", config=config)
        wait_until("containerd answers", lambda: succeeds(*self.machine.enter(), "ctr", "version"))


def _inherit_controllers(cgroup: Path) -> None:
    """A new cgroup starts with no controllers under cgroup v2, and with an empty cpuset under v1."""
    if (controllers := cgroup.parent / "cgroup.controllers").exists():
        for controller in controllers.read_text().split():
            (cgroup.parent / "cgroup.subtree_control").write_text(f"+{controller}")
        return
    for limit in ("cpuset.cpus", "cpuset.mems"):
        if (cgroup.parent / limit).exists():
            (cgroup / limit).write_text((cgroup.parent / limit).read_text())


def nodes() -> list[Node]:
    matches = [re.fullmatch(r"node(\d+)", machine.name) for machine in machines()]
    return [Node(int(match[1])) for match in matches if match]
