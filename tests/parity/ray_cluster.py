"""A Ray cluster on this machine that talks to nothing else."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"
NODE = {"node_ip_address": LOOPBACK, "num_cpus": 1}


@contextmanager
def two_nodes():
    import ray
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    # A short name: Ray keeps sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, pytest.MonkeyPatch.context() as patch:
        # Otherwise Ray learns its address by connecting to a public DNS server, and listens on that address.
        patch.setenv(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and the usage statistics off, this server asks the cloud metadata
        # addresses where it runs, and reports that the statistics are off.
        patch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
        for name, value in {
            "RAY_USAGE_STATS_ENABLED": "0",
            # Starting processes is most of these tests' time: keep the idle ones, and start few.
            "RAY_num_workers_soft_limit": "8",
            "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",
            "RAY_TMPDIR": folder,
            "HOME": folder,  # for the cluster's token
            "PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in sys.path),
        }.items():
            patch.setenv(name, value)
        # With a TPU to describe, a node would ask Google's metadata server.
        settings = NODE | {"resources": {"TPU": 0}}
        cluster = Cluster()
        try:
            cluster.add_node(**settings, include_dashboard=False, no_monitor=True)
            ray.init(cluster.address, _node_ip_address=LOOPBACK)
            cluster.add_node(**settings)
            assert [one["NodeManagerAddress"] for one in ray.nodes()] == [LOOPBACK] * 2
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
