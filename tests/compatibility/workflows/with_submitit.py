import os
import subprocess
import time
from pathlib import Path

import submitit
from checks import states, until


class Counter(submitit.helpers.Checkpointable):
    """Waits to be interrupted in its first run, and returns in its second."""

    def __init__(self):
        self.runs = 0

    def __call__(self):
        self.runs += 1
        if self.runs == 1:
            Path("began").touch()
            time.sleep(1000)
        return self.runs, os.environ["SLURM_RESTART_COUNT"]


executor = submitit.AutoExecutor(folder="logs/%j")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=10, mem_gb=1, slurm_array_parallelism=2)

squares = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
assert [job.result() for job in squares] == [4, 9, 16]

counter = executor.submit(Counter())
until(Path("began").exists)
subprocess.run(["scancel", counter.job_id, "--signal", "USR2"], check=True)
assert counter.result() == (2, "1")

broken = executor.submit(int, "no number")
assert "invalid literal" in str(broken.exception())

executor.update_parameters(tasks_per_node=2)
assert executor.submit(lambda: submitit.JobEnvironment().global_rank).results() == [0, 1]

endless = executor.submit(time.sleep, 1000)
until(lambda: endless.get_info(mode="force").get("State") == "RUNNING")
endless.cancel()
until(lambda: endless.get_info(mode="force")["State"] == "CANCELLED")
until(lambda: states() == ["succeeded", "succeeded", "failed", "succeeded", "cancelled"])
