# All that the operator may do, in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fedcore-operator
rules:
  - apiGroups: [fedcore.dev]
    resources: [experiments]
    verbs: [get, list, watch, patch]
  - apiGroups: [fedcore.dev]
    resources: [experiments/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
