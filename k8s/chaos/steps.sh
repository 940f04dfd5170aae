# What the scenarios share. They disturb the releases of docs/how-to/deploy-on-kubernetes.md, in $NAMESPACE.
# shellcheck shell=bash
set -euo pipefail
kubectl() { command kubectl -n "${NAMESPACE:-fedcore}" "$@"; }
status() { kubectl get "experiment/$name" -o "jsonpath={.status.$1}"; }

# Usage: approve SITE [OPTION...]. It waits until the site has heard of the run.
approve() {
  local said give_up=$((SECONDS + 600))
  until said=$(kubectl exec "deployment/$1-worker" -- \
    fedcore site approve /etc/fedcore/settings/site.yaml "$(status run)" --yes "${@:2}" 2>&1); do
    [ "$SECONDS" -lt "$give_up" ] || { echo "$said" >&2 && return 1; }
    sleep 1
  done
}

# Usage: begin NAME [OPTION...]. Both sites approve the run, with those options.
begin() {
  name=$1
  kubectl create -f "$(dirname "${BASH_SOURCE[0]}")/../experiments/$name.yaml"
  kubectl wait "experiment/$name" --for=condition=Accepted --timeout=10m
  for site in oslo tartu; do approve $site "${@:2}"; done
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
