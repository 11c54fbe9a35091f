mask() {
    sed -E "s/\b70[0-9]{4}([0-9]{10})?(\b|_)/ID\2/g; s/[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}/DATE/g; s|$HOME|HOME|g"
}
await() { until "$@"; do sleep 0.05; done; }
prints() { [ "$("${@:2}")" = "$1" ]; }
gone() { await prints "" squeue -h -j "$1"; }
running() { await prints R squeue -h -j "$1" -o %t; }
# Slurm's record of a job gets its partition last.
booked() { await prints "batch|$2" eval "sacct -nXP -j $1 -o partition,state | cut -d' ' -f1 | sort -u"; }
# These submit, and set J.
submit() { J=$(sbatch --parsable "$@"); }
held() { submit -H "$@" --wrap true; }
sleeper() { submit "$@" --wrap 'sleep 100' && running "$J"; }
finished() { submit "$@" && gone "$J"; }
shown() { finished -o out "$@" && cat out; }
script() { printf '%s\n' '#!/bin/bash' "$@" > job.sh; }
keys() { tr ' ' '\n' | grep -E "^($1)="; }
vars() { echo "env | grep -E '^SLURM_($1)=' | sort"; }
tidy() { scancel -u root && await prints "" squeue -h; }
