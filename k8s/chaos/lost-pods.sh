#!/usr/bin/env bash
# Deletes the coordinators, a worker, the broker and the operator in mid-run. The model must be an undisturbed run's.
. "$(dirname "$0")/steps.sh"

begin long
for pods in component=coordinator instance=tartu component=nats component=operator; do
  after_rounds 1
  kubectl delete pods --selector "app.kubernetes.io/$pods"
done
finish
