import os
import sys

import parsl
from checks import states, until
from parsl import launchers, providers
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState

OPTIONS = {
    "SlurmProvider": {"launcher": launchers.SrunLauncher()},
    "GridEngineProvider": {},
    "TorqueProvider": {"launcher": launchers.SingleNodeLauncher()},
    "CondorProvider": {},
}
provider = getattr(providers, sys.argv[1])(
    init_blocks=1, max_blocks=1, worker_init=f"export PATH={os.environ['PATH']}", **OPTIONS[sys.argv[1]]
)
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2, provider=provider)


@parsl.python_app
def square(number):
    return number * number


def state(job):
    return provider.status([job])[0].state


with parsl.load(parsl.Config(executors=[executor], strategy="none", strategy_period=0.5)):
    assert sum(future.result() for future in [square(number) for number in range(10)]) == 285
    assert isinstance(square("text").exception(), TypeError)
    assert state(executor.blocks_to_job_id["0"]) == JobState.RUNNING
until(lambda: states() == ["cancelled"])

broken = provider.submit("exit 3", 1)
until(lambda: state(broken) in (JobState.FAILED, JobState.COMPLETED))
assert states()[1:] in (["failed"], ["succeeded"])
