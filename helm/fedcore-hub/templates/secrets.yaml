{{- if and (not .Values.loginSecret) (or .Values.nats.tlsSecret (not .Values.nats.enabled)) }}
{{- fail "With a broker or a certificate of your own, name a Secret with the hub's login.json as loginSecret." }}
{{- end }}
{{- if and .Values.loginSecret .Values.nats.enabled (not .Values.nats.tlsSecret) }}
{{- fail "loginSecret needs nats.tlsSecret, whose authority it names, or nats.enabled=false." }}
{{- end }}

{{- if not .Values.loginSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-authority")).data }}
{{- $authority := "" }}
{{- $password := randAlphaNum 40 }}
{{- if $kept }}
{{- $authority = buildCustomCert (get $kept "ca.crt") (get $kept "ca.key") }}
{{- $password = b64dec $kept.password }}
{{- else }}
{{- $authority = genCA "fedcore hub's authority" 3650 }}
{{- end }}
# No pod mounts it. Like the broker's volumes it outlasts the release, so that sites' credentials do.
apiVersion: v1
kind: Secret
metadata: {{- include "hub.metadata" (list $ "authority") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  ca.crt: {{ b64enc $authority.Cert }}
  ca.key: {{ b64enc $authority.Key }}
  password: {{ b64enc $password }}
---
{{- $names := list "localhost" (include "hub.service" .) (printf "*.%s-nodes.%s.svc" .Release.Name .Release.Namespace) }}
{{- $addresses := list "127.0.0.1" }}
{{- if regexMatch "^[0-9.]+$" .Values.access.host }}
{{- $addresses = append $addresses .Values.access.host }}
{{- else if .Values.access.host }}
{{- $names = append $names .Values.access.host }}
{{- end }}
{{- $certificate := genSignedCert "fedcore hub" $addresses $names 3650 $authority }}
apiVersion: v1
kind: Secret
metadata: {{- include "hub.metadata" (list $ "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  ca.crt: {{ b64enc $authority.Cert }}
  {{- /* It is kept for as long as it names the same host, so that an upgrade changes only what it must. */}}
  {{- $earlier := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-tls") }}
  {{- if and $kept (eq (dig "data" "host" "none" $earlier) (b64enc .Values.access.host)) }}
  tls.crt: {{ get $earlier.data "tls.crt" }}
  tls.key: {{ get $earlier.data "tls.key" }}
  {{- else }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
  host: {{ b64enc .Values.access.host | quote }}
---
{{- if and .Values.ingress.host (not .Values.ingress.tlsSecret) }}
{{- $outer := genSignedCert "fedcore hub" nil (list .Values.ingress.host) 3650 $authority }}
apiVersion: v1
kind: Secret
metadata: {{- include "hub.metadata" (list $ "web") | nindent 2 }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $outer.Cert }}
  tls.key: {{ b64enc $outer.Key }}
---
{{- end }}
{{- $login := dict "user" "hub" "password" $password "authority" $authority.Cert }}
{{- $inside := printf "tls://%s:4222" (include "hub.nodes" . | replace "," ":4222,tls://") }}
{{- $outside := ternary (include "hub.url" .) "tls://localhost:4222" (ne .Values.access.host "") }}
apiVersion: v1
kind: Secret
metadata: {{- include "hub.metadata" (list $ "login") | nindent 2 }}
data:
  login.json: {{ merge (dict "url" $inside) $login | toJson | b64enc }}
  # For the fedcore command's --hub.
  hub: {{ dict "format" 1 "login" (merge (dict "url" $outside) $login) | toJson | b64enc }}
{{- end }}
