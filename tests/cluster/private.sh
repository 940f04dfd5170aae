#!/usr/bin/env bash
# Usage: private.sh FOLDER COMMAND...
# Runs the command beside a one-node cluster, in namespaces and cgroups of their own that end with it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) groups=()

leave() {
  [ -z "${inside:-}" ] || { kill -KILL "$inside" 2>/dev/null && wait "$inside"; } || true
  for _ in $(seq 100); do find "${groups[@]}" -depth -type d -exec rmdir {} + 2>/dev/null && break || sleep 0.1; done
}
trap leave EXIT

while IFS=: read -r _ controllers own; do
  hierarchy=${controllers#name=}
  parent=/sys/fs/cgroup/${hierarchy:-unified}$own
  [ -d "$parent" ] || continue
  mkdir "$parent/fedcore-$$" && groups+=("$parent/fedcore-$$")
  case $controllers in
    cpuset) for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$parent/fedcore-$$/$file"; done ;;
    memory) echo 12G >"$parent/fedcore-$$/memory.limit_in_bytes" ;;
    pids) echo 4096 >"$parent/fedcore-$$/pids.max" ;;
  esac
done </proc/self/cgroup

(
  for group in "${groups[@]}"; do echo "$BASHPID" >"$group/cgroup.procs"; done
  exec unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --propagation private \
    bash -euo pipefail -c 'kept=$1; shift; . "$0/isolate.sh"; . "$0/node.sh"; "$@"; exit' "$here" "$@"
) &
inside=$!
wait "$inside"
