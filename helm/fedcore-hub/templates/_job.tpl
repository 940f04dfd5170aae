{{/*
A Job that runs "python -m fedcore.kube.setup COMPONENT SETTINGS", with its rights and its NetworkPolicy.
It takes (list $ COMPONENT SETTINGS RULES). Where Helm sees the cluster it is a hook, so its failure stops an upgrade
before anything has changed. Elsewhere Argo CD runs it first, and it is named after its pod, which cannot be changed.
*/}}
{{- define "hub.job" -}}
{{- $root := first . }}
{{- $job := list $root (index . 1) }}
{{- $name := printf "%s-%s" $root.Release.Name (index . 1) }}
{{- $annotations := dict "argocd.argoproj.io/sync-wave" "-1" }}
{{- $pod := include "hub.job.pod" . }}
{{- $suffix := print "-" (sha256sum $pod | trunc 8) }}
{{- if include "hub.seesCluster" $root }}
{{- $suffix = "" }}
{{- $annotations = dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "hub.metadata" $job | nindent 2 }}
  annotations: {{ toJson $annotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "hub.metadata" $job | nindent 2 }}
  annotations: {{ toJson $annotations }}
rules: {{ toJson (index . 3) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "hub.metadata" $job | nindent 2 }}
  annotations: {{ toJson $annotations }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $root.Release.Namespace }}}
{{- if $root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "hub.metadata" $job | nindent 2 }}
  annotations: {{ toJson $annotations }}
spec:
  podSelector:
    matchLabels: {{- include "hub.selector" $job | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    {{- range $root.Values.networkPolicy.apiServerPorts }}
    - ports: [{port: {{ . }}}]
    {{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}{{ $suffix }}
  labels: {{- include "hub.selector" $job | nindent 4 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") $annotations | toJson }}
spec:
  backoffLimit: {{ ternary 6 0 (ne $suffix "") }}
  template: {{- $pod | nindent 4 }}
{{- end }}

{{- define "hub.job.pod" -}}
{{- $root := first . }}
{{- $component := index . 1 -}}
metadata:
  labels: {{- include "hub.selector" (list $root $component) | nindent 4 }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $root.Release.Name }}-{{ $component }}
  {{- include "hub.placed" (list $root $root.Values.operator) | nindent 2 }}
  containers:
    - name: {{ $component }}
      image: {{ quote $root.Values.operatorImage }}
      command: [python, -m, fedcore.kube.setup, {{ $component }}]
      args: [{{ merge (dict "namespace" $root.Release.Namespace) (index . 2) | toJson | quote }}]
      env: {{ toJson $root.Values.operator.env }}
      resources: {{ toJson $root.Values.operator.resources }}
      {{- include "hub.confined" $root | nindent 6 }}
{{- end }}
