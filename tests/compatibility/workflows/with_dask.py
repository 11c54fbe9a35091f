import os
import sys

import dask_jobqueue
from checks import states, until
from distributed import Client

kind = getattr(dask_jobqueue, sys.argv[1])
options = {
    "cores": 1,
    "memory": "1GB",
    "log_directory": "logs",
    "scheduler_options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--host", "127.0.0.1"],
}

if kind is dask_jobqueue.HTCondorCluster:
    options["disk"] = "1GB"

with kind(**options) as cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    client.wait_for_workers(2, timeout=90)
    assert client.submit(sum, client.map(lambda n: n * n, range(10))).result() == 285
    assert sorted(client.run(os.getenv, "DUNLIN_JOB_ID").values()) == ["1", "2"]
    assert isinstance(client.submit(int, "no number").exception(), ValueError)

with kind(**options | {"worker_extra_args": ["--no-such-option"]}) as cluster:
    cluster.scale(jobs=1)
    until(lambda: states()[2:] == ["failed"])

# This worker never comes to connect, so only a cancel can end it.
with kind(**options, job_script_prologue=["sleep 1000"]) as cluster:
    cluster.scale(jobs=1)
    until(lambda: states()[3:] == ["running"])
until(lambda: states()[3:] == ["cancelled"])
