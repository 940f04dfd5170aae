#!/usr/bin/env bash
# Usage: backup.sh save|restore NAMESPACE RELEASE FOLDER
# Copies the store of a hub's broker into a new folder, or back from it. The broker is stopped meanwhile, and runs wait.
set -euo pipefail
[ $# = 4 ] && [[ $1 =~ ^(save|restore)$ ]] || { sed -n '2s/^# //p' "$0" >&2 && exit 2; }
action=$1 namespace=$2 release=$3 folder=$4
broker=statefulset/$release-nats pod=$release-backup
kubectl() { command kubectl -n "$namespace" "$@"; }
field() { kubectl get "$broker" -o "jsonpath={$1}"; }
stop() { echo "$1" >&2 && exit 1; }
digests() { (cd "$folder" && openssl sha256 -r store-*.tar); }
authority() { kubectl get "secret/$release-authority" --ignore-not-found -o "$1"; }
umask 077

nodes=$(field '.metadata.annotations.fedcore\.dev/replicas')
numbers=$(seq 0 $((nodes - 1)))
if [ "$action" = save ]; then
  mkdir "$folder" || stop "Give a new folder."
  # The authority's Secret, with the labels and annotations by which Helm adopts it. A hub with a loginSecret has none.
  authority 'jsonpath={"apiVersion: v1\nkind: Secret\ndata: "}{.data}{"\nmetadata:\n  name: "}{.metadata.name}
  labels: {.metadata.labels}
  annotations: {.metadata.annotations}
' >"$folder/authority.yaml"
else
  digests | cmp -s - "$folder/SHA256SUMS" || stop "$folder is damaged or incomplete. Nothing was changed. Use another backup."
  [ "$(wc -l <"$folder/SHA256SUMS")" -eq "$nodes" ] || stop "The backup has another number of nodes than nats.replicas."
  password=$(authority 'jsonpath={.data.password}')
  [ ! -s "$folder/authority.yaml" ] || grep -qF -- "\"$password\"" "$folder/authority.yaml" ||
    stop "This hub has another authority than the backup. Replace its Secret with $folder/authority.yaml, and upgrade it."
fi

# A store that is half restored is never served: after a failure the broker stays stopped, until a restore succeeds.
serves_again=true
finish() {
  kubectl delete "pod/$pod" --ignore-not-found
  $serves_again || stop "The restore failed, and the broker stays stopped. Run this again."
  kubectl scale "$broker" --replicas="$nodes"
}
trap finish EXIT
kubectl scale "$broker" --replicas=0
for node in $numbers; do kubectl wait "pod/$release-nats-$node" --for=delete --timeout=10m; done

for node in $numbers; do
  kubectl delete "pod/$pod" --ignore-not-found
  kubectl create -f- <<EOF
apiVersion: v1
kind: Pod
metadata: {name: "$pod"}
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  securityContext: $(field .spec.template.spec.securityContext)
  imagePullSecrets: $(field .spec.template.spec.imagePullSecrets)
  tolerations: $(field .spec.template.spec.tolerations)
  volumes: [{name: store, persistentVolumeClaim: {claimName: "store-$release-nats-$node"}}]
  containers:
    - name: backup
      image: "$(field '.spec.template.spec.initContainers[0].image')"
      command: [sleep, infinity]
      volumeMounts: [{name: store, mountPath: /store}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
EOF
  kubectl wait "pod/$pod" --for=condition=Ready --timeout=20m
  if [ "$action" = save ]; then
    kubectl exec "$pod" -- tar --create --directory=/store jetstream >"$folder/store-$node.tar"
    tar --list --file="$folder/store-$node.tar" >/dev/null
  else
    serves_again=false
    kubectl exec -i "$pod" -- sh -c 'rm -rf /store/jetstream && tar --extract --directory=/store && sync -f /store' \
      <"$folder/store-$node.tar"
  fi
done
serves_again=true
[ "$action" = restore ] || { digests >"$folder/SHA256SUMS" && sync; }
