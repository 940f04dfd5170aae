apiVersion: v2
name: fedcore-hub
description: The hub of a fedcore federation, with its broker, coordinators and operator
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.29.0-0" # the doorkeeper, which syncs the broker's accounts, is a sidecar that starts first
