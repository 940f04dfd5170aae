#!/usr/bin/env bash
# Usage: upload.sh NAMESPACE CLAIM FOLDER IMAGE [SIZE]
# Copies a folder into a new volume, for trying fedcore out. A hospital's data is usually on one already.
set -euo pipefail
[ -d "${3:-}" ] && [ $# -ge 4 ] || { sed -n '2s/^# //p' "$0" >&2 && exit 2; }
namespace=$1 claim=$2 folder=$3 image=$4 size=${5:-5G}

kubectl -n "$namespace" create -f- <<EOF
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: "$claim"}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: "$size"}}}
EOF
trap 'kubectl -n "$namespace" delete pod "upload-$claim"' EXIT
kubectl -n "$namespace" create -f- <<EOF
apiVersion: v1
kind: Pod
metadata: {name: "upload-$claim"}
spec:
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
  volumes: [{name: data, persistentVolumeClaim: {claimName: "$claim"}}]
  containers:
    - name: upload
      image: "$image"
      command: [sleep, infinity]
      volumeMounts: [{name: data, mountPath: /data}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
EOF
kubectl -n "$namespace" wait "pod/upload-$claim" --for=condition=Ready --timeout=20m
(cd "$folder" && find . -mindepth 1 -maxdepth 1 -print0 | tar --create --dereference --null --files-from=-) |
  kubectl -n "$namespace" exec -i "upload-$claim" -- tar --extract --directory=/data
