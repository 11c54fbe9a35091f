mask() {
    sed -E "s/70[0-9]{4}\b/ID/g; s|[0-9]{2}/[0-9]{2}/[0-9]{4} [0-9:]{8}|DATE|; s/[0-9-]{10}T[0-9:]{8}/DATE/; s/0\.[0-9]{5}/PRIORITY/
        s/ +xmlns:xsd=\"[^\"]*\"//; s/([0-9] +)[0-9]+\.[0-9]{2} +lx/\1LOAD lx/; s|$HOME|HOME|g"
}
await() { until "$@"; do sleep 0.05; done; }
prints() { [ "$("${@:2}")" = "$1" ]; }
idle() { await prints "" qstat -u '*'; }
# These submit, and set J.
submit() { J=$(qsub -terse -cwd "$@" | cut -d. -f1); }
held() { submit -h "$@" -b y true; }
sleeper() { submit "$@" -b y sleep 100 && await eval "qstat -s r | grep -q '^ *$J .* r '"; }
finished() { submit "$@" && idle; }
shown() { finished -j y -o out "$@" && cat out; }
script() { printf '%s\n' '#!/bin/bash' "$@" > job.sh; }
vars() { script "env | grep -E '^($1)=' | sort"; }
booked() { await qacct -j "$J" >/dev/null 2>&1; qacct -j "$J" | grep -E "^($1) "; }
tidy() { qdel -u root >/dev/null; idle; }
