# What the scenarios share. They disturb the releases of docs/deployment.md, in $NAMESPACE.
# shellcheck shell=bash
set -euo pipefail
kubectl() { command kubectl -n "${NAMESPACE:-fedcore}" "$@"; }
status() { kubectl get "experiment/$name" -o "jsonpath={.status.$1}"; }

begin() {
  name=$1
  kubectl create -f "$(dirname "${BASH_SOURCE[0]}")/../experiments/$name.yaml"
}

# Fails if the run ends first, as a fault would then prove nothing.
after_rounds() {
  local round goal give_up=$((SECONDS + 600))
  round=$(status round) && goal=$((${round:-0} + $1))
  while [ "$SECONDS" -lt "$give_up" ] && ! [[ $(status phase) =~ Succeeded|Failed ]]; do
    round=$(status round) && [ "${round:-0}" -ge "$goal" ] && echo "Round $round" && return
    sleep 0.5
  done
  echo "The run is $(status phase), and not under way in round $goal. $(status message)" >&2 && return 1
}

finish() { kubectl wait "experiment/$name" --for=condition=Succeeded --timeout=30m; }
