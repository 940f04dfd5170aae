#!/usr/bin/env bash
# Scales a site to zero and back, while the other trains on. With the argument "asynchronous", under FedBuff.
. "$(dirname "$0")/steps.sh"

begin "${1:-quorum}" --consent updates # secure aggregation cannot hide the update of a site that trains alone
after_rounds 6 # under FedBuff a round has one site, and both should have had their turn
kubectl scale deployment/tartu-worker --replicas=0
after_rounds 4
# On a quick machine the run would end before the pod has started.
kubectl patch "experiment/$name" --type=merge -p '{"spec": {"suspend": true}}'
kubectl scale deployment/tartu-worker --replicas=1
kubectl rollout status deployment/tartu-worker
kubectl patch "experiment/$name" --type=merge -p '{"spec": {"suspend": false}}'
finish
