#!/usr/bin/env bash
# Usage: remove-cgroups.sh NAME. Ends the processes in the lab's cgroups and removes those, as they alone
# do not go with its namespaces.
set -uo pipefail
# shellcheck source=test/node/cgroups.sh
source "$(dirname "$0")/cgroups.sh"

while read -r parent; do
  for _ in {1..100}; do
    [[ -d $parent/$1 ]] || break
    find "$parent/$1" -name cgroup.procs -exec cat {} + | grep -vx 0 | xargs -r kill -KILL
    find "$parent/$1" -depth -type d -delete || sleep 0.1
  done 2>/dev/null
done < <(parent_cgroups)
