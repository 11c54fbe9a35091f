import signal
import subprocess
import sys
from pathlib import Path

from checks import states, until

Path("Snakefile").write_text("""
rule total:
    input: expand("square{n}", n=[2, 3, 4])
    output: "total"
    resources: mem_mb=600, runtime=5, slurm_account="lab"
    shell: "awk '{{sum += $1}} END {{print sum}}' {input} > {output}"
rule square:
    output: "square{n}"
    threads: 2
    shell: "echo $(({wildcards.n} * {wildcards.n})) > {output}"
rule broken:
    output: "never"
    shell: "exit 3"
rule endless:
    output: "late"
    shell: "touch began; sleep 1000"
""")


def generic(submit):
    return ["cluster-generic", "--cluster-generic-submit-cmd", submit, "--cluster-generic-cancel-cmd", "qdel"]


EXECUTORS = {
    "slurm": ["slurm", "--slurm-init-seconds-before-status-checks=1"],
    "gridengine": generic("qsub -terse -cwd -V -pe smp {threads}"),
    "torque": generic("qsub -V -l nodes=1:ppn={threads}"),
}
command = ["snakemake", "--jobs=4", "--seconds-between-status-checks=1", "--executor", *EXECUTORS[sys.argv[1]]]

subprocess.run(command, check=True)
assert Path("total").read_text() == "29\n"
until(lambda: states() == ["succeeded"] * 4)

assert subprocess.run([*command, "--", "broken"], check=False).returncode == 1
until(lambda: states()[4:] == ["failed"])

with subprocess.Popen([*command, "--", "endless"]) as interrupted:
    until(Path("began").exists)
    interrupted.send_signal(signal.SIGINT)
until(lambda: states()[5:] == ["cancelled"])
