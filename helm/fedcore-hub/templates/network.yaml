{{- if .Values.networkPolicy.enabled }}
{{- $nodes := dict "podSelector" (dict "matchLabels" (include "hub.selector" (list $ "nats") | fromYaml)) }}
{{- range $component := list "coordinator" "operator" "nats" (ternary "console" "" .Values.console.enabled) | compact }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "hub.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "hub.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if or (eq $component "nats") $.Values.networkPolicy.metricsFrom }}
  ingress:
    {{- with $.Values.networkPolicy.metricsFrom }}
    - {ports: [{port: 8080}], from: {{ toJson . }}}
    {{- end }}
    {{- if eq $component "nats" }}
    - {ports: [{port: 6222}], from: [{{ toJson $nodes }}]}
    - ports: [{port: 4222}{{ if $.Values.ingress.host }}, {port: 8443}{{ end }}]
      {{- with $.Values.access.from }}
      from:
        - namespaceSelector: {} # this cluster's pods
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if eq $component "nats" }}
    - {ports: [{port: 6222}], to: [{{ toJson $nodes }}]}
    {{- else }}
    - ports: [{port: 4222}]
      {{- if $.Values.nats.enabled }}
      to: [{{ toJson $nodes }}]
      {{- end }}
    {{- if eq $component "operator" }}
    {{- range $.Values.networkPolicy.apiServerPorts }}
    - ports: [{port: {{ . }}}]
    {{- end }}
    {{- else if and (eq $component "coordinator") (not $.Values.models.claim) }}
    {{- range append (include "hub.proxyPorts" $.Values | fromJsonArray) 443 | uniq }}
    - ports: [{port: {{ . }}}]
    {{- end }}
    {{- end }}
    {{- range $.Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
