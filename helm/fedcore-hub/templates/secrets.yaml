{{- /*
The hub's authority, password and certificates are made once. Where Helm sees the cluster, it finds the earlier ones.
A render without a cluster would make new ones each time, so it holds none, but a Job that makes those that are missing.
*/}}
{{- if not .Values.loginSecret }}
{{- $names := list "localhost" (include "hub.service" .) (printf "*.%s-nodes.%s.svc" .Release.Name .Release.Namespace) }}
{{- $addresses := list "127.0.0.1" }}
{{- if regexMatch "^[0-9.]+$" .Values.access.host }}
{{- $addresses = append $addresses .Values.access.host }}
{{- else if .Values.access.host }}
{{- $names = append $names .Values.access.host }}
{{- end }}
{{- $certificates := dict "tls" (dict "host" .Values.access.host "names" $names "addresses" $addresses) }}
{{- with .Values.ingress }}{{ if and .host (not .tlsSecret) }}
{{- $_ := set $certificates "web" (dict "host" .host "names" (list .host) "addresses" list) }}
{{- end }}{{ end }}
{{- $inside := printf "tls://%s:4222" (include "hub.nodes" . | replace "," ":4222,tls://") }}
{{- $outside := ternary (include "hub.url" .) "tls://localhost:4222" (ne .Values.access.host "") }}

{{- if include "hub.seesCluster" . }}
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
{{- range $component, $wanted := $certificates }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "hub.metadata" (list $ $component) | nindent 2 }}
type: kubernetes.io/tls
data:
  ca.crt: {{ b64enc $authority.Cert }}
  host: {{ b64enc .host | quote }}
  {{- /* It is kept while its host and its authority are the same, so that an upgrade changes only what it must. */}}
  {{- $earlier := (lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s" $.Release.Name $component)).data | default dict }}
  {{- if and (eq (get $earlier "ca.crt") (b64enc $authority.Cert)) (eq (get $earlier "host") (b64enc .host)) }}
  tls.crt: {{ get $earlier "tls.crt" }}
  tls.key: {{ get $earlier "tls.key" }}
  {{- else }}
  {{- $certificate := genSignedCert "fedcore hub" .addresses .names 3650 $authority }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
---
{{- $login := dict "user" "hub" "password" $password "authority" $authority.Cert }}
apiVersion: v1
kind: Secret
metadata: {{- include "hub.metadata" (list $ "login") | nindent 2 }}
data:
  login.json: {{ merge (dict "url" $inside) $login | toJson | b64enc }}
  # For the fedcore command's --hub.
  hub: {{ dict "format" 1 "login" (merge (dict "url" $outside) $login) | toJson | b64enc }}

{{- else }}
{{- $secrets := list }}
{{- range list "authority" "login" "tls" "web" }}{{ $secrets = append $secrets (printf "%s-%s" $.Release.Name .) }}{{ end }}
{{- $create := dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "create") }}
{{- $change := dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" $secrets "verbs" (list "get" "patch") }}
{{- $settings := dict "release" .Release.Name "certificates" $certificates "inside" $inside "outside" $outside }}
{{ include "hub.job" (list $ "credentials" $settings (list $create $change)) }}
{{- end }}
{{- end }}
