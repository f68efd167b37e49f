"""DDP and DTensors, with two ranks on one GPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.gpu.support import DEVICE


def test_two_ranks_train_and_compile_each_kernel_once(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    here = Path(__file__)
    environment = {
        **os.environ,
        "CUTLASS_OPS_CACHE_DIR": str(tmp_path / "cold"),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(here.parents[2]), *sys.path]),
    }
    command = [*torchrun, *address, here.with_name("distributed_worker.py"), DEVICE, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    compiled = [key for rank in range(2) for key in (tmp_path / f"rank{rank}.txt").read_text().split()]
    assert compiled and len(compiled) == len(set(compiled))
