#!/usr/bin/env bash
# Scales a site to zero and back, while the other trains on. With the argument "asynchronous", under FedBuff.
. "$(dirname "$0")/steps.sh"

begin "${1:-quorum}"
after_rounds 1
kubectl scale deployment/tartu-worker --replicas=0
after_rounds 4
kubectl scale deployment/tartu-worker --replicas=1
finish
