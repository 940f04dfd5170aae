{{- if .Values.networkPolicy.enabled }}
{{- $proxies := include "site.proxyPorts" .Values | fromJsonArray }}
{{- range $component := list "worker" "pool" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "site.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "site.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with $.Values.networkPolicy.metricsFrom }}
  ingress:
    - {ports: [{port: 8080}], from: {{ toJson . }}}
  {{- end }}
  {{- $rules := $.Values.networkPolicy.egress }}
  {{- if or (eq $component "worker") (not $.Values.models.claim) }}
  {{- $rules = append $rules (dict "ports" (list (dict "port" 53 "protocol" "UDP") (dict "port" 53 "protocol" "TCP"))) }}
  {{- end }}
  {{- if not $.Values.models.claim }}
  {{- range append $proxies 443 | uniq }}
  {{- $rules = append $rules (dict "ports" (list (dict "port" .))) }}
  {{- end }}
  {{- end }}
  {{- if eq $component "worker" }}
  {{- /* To a hub in this cluster, a policy sees its pod's port, 4222, and not its Service's. */}}
  {{- $ports := append (regexFindAll ":[0-9]+" $.Values.hub.url -1) (ternary ":443" ":4222" (hasPrefix "wss:" $.Values.hub.url)) }}
  {{- with $.Values.proxy }}{{ $ports = list (regexFind ":[0-9]+$" .) }}{{ end }}
  {{- if and (hasPrefix "wss:" $.Values.hub.url) (not $.Values.proxy) }}
  {{- range $proxies }}{{ $ports = append $ports (print ":" .) }}{{ end }}
  {{- end }}
  {{- range uniq $ports }}
  {{- $rule := dict "ports" (list (dict "port" (trimPrefix ":" . | atoi))) }}
  {{- with $.Values.networkPolicy.hub }}{{ $_ := set $rule "to" . }}{{ end }}
  {{- $rules = append $rules $rule }}
  {{- end }}
  {{- end }}
  {{- with $rules }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
