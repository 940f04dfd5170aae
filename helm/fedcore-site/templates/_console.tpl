{{/* The console's container and, with a host, the proxy beside it. It takes (list $ COMMAND SHARED), where SHARED is a dict of more fields. */}}
{{- define "site.console.containers" -}}
{{- $values := (first .).Values }}
{{- $command := concat (index . 1) (list "--port" "8700") }}
{{- $confined := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- $proxies := list }}
{{- with $values.console.signIn }}{{ if .host }}
{{- if not .proxy.image }}{{ fail "console.signIn.host needs console.signIn.proxy, the container that signs people in." }}{{ end }}
{{- $command = concat $command (list "--url" (print "https://" .host) "--user-header" .userHeader) }}
{{- range .administrators }}{{ $command = append $command (print "--administrator=" .) }}{{ end }}
{{- $proxies = list (merge (dict "name" "sign-in") .proxy (dict "securityContext" $confined)) }}
{{- end }}{{ end }}
{{- $own := dict "name" "console" "image" $values.image "imagePullPolicy" $values.imagePullPolicy "command" $command }}
{{- $own = merge $own (dict "securityContext" $confined "resources" $values.console.resources) (last .) }}
{{- toYaml (prepend $proxies $own) }}
{{- end }}

{{/* The Service, Ingress and NetworkPolicy that lead to that proxy. The console itself listens on the pod's loopback. It takes (list $ COMPONENT), which has the pod. */}}
{{- define "site.console.ingress" -}}
{{- $root := first . }}
{{- $pods := include "site.selector" . }}
{{- with $root.Values.console.signIn }}{{ if .host }}
---
apiVersion: v1
kind: Service
metadata: {{- include "site.metadata" (list $root "console") | nindent 2 }}
spec:
  selector: {{- $pods | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: {{ .port }}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "site.metadata" (list $root "console") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $root.Release.Name }}-console, port: {name: http}}
{{- if $root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "site.metadata" (list $root "sign-in") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $pods | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ .port }}}]
  {{- with .egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}{{ end }}
{{- end }}
