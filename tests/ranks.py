"""Run a function in two processes that form a gloo group on loopback."""

import datetime
import os
import runpy
import subprocess
import sys
import warnings

import torch.distributed as dist

import fxhooks


def run_on_two_ranks(job, folder):
    """Call ``job(rank)``, a function at the top of its file, in each process. Both must succeed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / "store").as_uri()
    command = [sys.executable, __file__, job.__code__.co_filename, job.__name__, store]
    workers = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    _, file, name, store, rank = sys.argv
    job = runpy.run_path(file)[name]
    warnings.simplefilter("error", fxhooks.EagerFallbackWarning)
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), 2, int(rank))
    job(int(rank))
    dist.barrier()
    dist.destroy_process_group()
