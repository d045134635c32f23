"""torchrun on loopback."""

import os
import socket
import sys

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "LAMINA_TIMEOUT": "120"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(ranks, nodes=1):
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks // nodes}", f"--nnodes={nodes}"]
    return [*start, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
