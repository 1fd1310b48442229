"""A real Ray cluster on this machine, whose nodes can be killed and frozen.

Ray looks up outside addresses even when told not to, so it starts only where loopback is all there is.
"""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

NAMESPACE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "ACLFLOW_ISOLATED" in os.environ


def isolated(command, timeout=None, **options):
    """Run a command in a network namespace of its own, and end whatever it leaves behind."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | {
            "ACLFLOW_ISOLATED": "1",
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or a busy machine starves the actors
        }
        with subprocess.Popen(
            [*NAMESPACE, *command], env=environment, start_new_session=True, **options
        ) as child:
            try:
                return child.wait(timeout)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


class LocalCluster:
    """Ray's own health checks are left at their defaults."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        assert is_isolated(), "start Ray through `isolated`"
        self._cluster, self._frozen, self.nodes = Cluster(), [], []

    @property
    def address(self):
        return self._cluster.address

    def add(self):
        options = {
            "node_ip_address": "127.0.0.1",
            "object_store_memory": 100 << 20,
            "include_dashboard": False,
        }
        self.nodes.append(
            self._cluster.add_node(num_cpus=1, no_monitor=True, include_log_monitor=False, **options)
        )
        return self.nodes[-1]

    @staticmethod
    def holds(node, actor):
        return f"-{node.node_id[:6]}/" in (actor or "")

    @staticmethod
    def _processes(node):
        import psutil  # Ray brings its own

        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    @staticmethod
    def _signal(processes, number):
        import psutil

        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self, node):
        self._signal(self._processes(node), signal.SIGKILL)

    def freeze(self, node):
        self._frozen += self._processes(node)
        self._signal(self._frozen, signal.SIGSTOP)

    def thaw(self):
        self._signal(self._frozen, signal.SIGCONT)
        self._frozen = []

    def close(self):
        import ray

        self.thaw()
        ray.shutdown()
        for node in reversed(self.nodes):
            with suppress(Exception):
                self.kill(node)
            node.kill_all_processes(check_alive=False, allow_graceful=False)


@contextmanager
def local_cluster(nodes):
    cluster = LocalCluster()
    try:
        for _ in range(nodes):
            cluster.add()
        yield cluster
    finally:
        cluster.close()
