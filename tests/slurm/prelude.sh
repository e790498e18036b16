# Read by bash before each case. $POLL is the seconds between two looks at a job.
# $T is a word that no other case has, for job names.
sub() { sbatch --parsable "$@"; }
held() { sub -H "$@" --wrap true; }
rc() { "$@"; echo "rc=$?"; }
ok() { "$@" >&2 && echo accepted || echo refused; }
fin() { while [ -n "$(squeue -h -j "$1" -o %i 2>/dev/null)" ]; do sleep $POLL; done; }
booked() { fin "$1"; for _ in $(seq 30); do sacct -nP -j "$1" -o State,JobName | awk '/RUNNING|PENDING|allocation/{b=1} END{exit b||!NR}' && break; sleep .5; done; }
await() { for _ in $(seq 300); do [ -e "$1" ] && return; sleep .1; done; echo "no $1"; }
# Runs standard input as a bash job with these options, sets $J, and prints the job's standard output.
job() { { echo '#!/bin/bash'; cat; } > job.sh; J=$(sub -o out -e err "$@" job.sh) || { echo refused; return; }; fin $J; cat out; cat err >&2; }
# Prints the named Key=value pairs of `scontrol show job`.
show() { local all; all=$(scontrol -o show job "$1" | tr ' ' '\n'); shift; for k; do grep "^$k=" <<<"$all" || echo "no $k"; done; }
hosts() { sed -E 's/w(\[[0-9,-]+\]|[0-9])/HOST/g'; }
times() { sed -E 's/[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}/TIME/g'; }
here() { sed "s,$PWD,DIR,g"; }
printf '%s\n' '#!/bin/bash' 'for v; do s+=" $v=${!v-unset}"; done; echo $s' > vars; chmod +x vars
