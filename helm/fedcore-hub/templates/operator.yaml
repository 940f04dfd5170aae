{{- if .Values.operator.enabled }}
{{- $operator := list $ "operator" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hub.metadata" $operator | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "hub.selector" $operator | nindent 6 }}
  template: {{- include "hub.pod" $operator | nindent 4 }}
      serviceAccountName: {{ .Release.Name }}-operator
      containers:
        - {{- include "hub.program" $operator | nindent 10 }}
          image: {{ quote .Values.operatorImage }}
          resources: {{ toJson .Values.operator.resources }}
          env: {{ toJson .Values.operator.env }}
      volumes: {{- include "hub.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "hub.metadata" $operator | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "hub.metadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [fedcore.dev], resources: [experiments], verbs: [get, list, watch, patch]}
  - {apiGroups: [fedcore.dev], resources: [experiments/status], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "hub.metadata" $operator | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-operator, namespace: {{ quote .Release.Namespace }}}
{{- end }}
