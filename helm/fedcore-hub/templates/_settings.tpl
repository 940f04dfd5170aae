{{/* The nodes' names, with commas between. */}}
{{- define "hub.nodes" -}}
{{- range $node := until (int .Values.nats.replicas) -}}
{{ if $node }},{{ end }}{{ $.Release.Name }}-nats-{{ $node }}.{{ $.Release.Name }}-nodes.{{ $.Release.Namespace }}.svc
{{- end }}
{{- end }}

{{- define "hub.service" -}}
{{ .Release.Name }}-nats.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Where sites dial. */}}
{{- define "hub.url" -}}
{{- with .Values.access -}}
tls://{{ .host | default (include "hub.service" $) }}:{{ .port }}
{{- end }}
{{- end }}

{{/* Not empty if sites on port 443 reach the broker with no Ingress between. */}}
{{- define "hub.servesWebItself" -}}
{{ if and .Values.ingress.host (eq .Values.ingress.controller "none") }}true{{ end }}
{{- end }}

{{- define "hub.webSecret" -}}
{{ .Values.ingress.tlsSecret | default (print .Release.Name "-web") }}
{{- end }}

{{- define "hub.settings.common" -}}
"format": 1, "login": "/etc/fedcore/login/login.json", "probes": {"host": "0.0.0.0", "port": 8080}
{{- end }}

{{- define "hub.settings.coordinator" -}}
{ {{ include "hub.settings.common" . }},
  "storage": {"replicas": {{ .Values.nats.replicas }}, "upload_cap": {{ mul .Values.uploadGigabytes 1000000000 }}} }
{{- end }}

{{- define "hub.settings.operator" -}}
{ {{ include "hub.settings.common" . }},
  "namespace": {{ toJson .Release.Namespace }} }
{{- end }}

{{- define "hub.settings.doorkeeper" -}}
{ {{ include "hub.settings.common" . }},
  "node": "tls://localhost:4222", "url": {{ include "hub.url" . | toJson }},
  {{- with .Values.ingress }}{{ if .host }}
  "web_url": "wss://{{ .host }}",{{ if .tlsSecret }} "web_authority": {{ toJson .authority }},{{ end }}
  {{- end }}{{ end }}
  {{- if gt (int .Values.nats.replicas) 1 }}
  "replicated_store": "/store/jetstream",
  {{- end }}
  "accounts": "/etc/door/accounts.conf", "pid_file": "/etc/door/nats.pid" }
{{- end }}

{{- define "hub.settings.nats" -}}
# Sites dial {{ include "hub.url" . }}.
server_name: $POD_NAME
listen: "0.0.0.0:4222"
https: "0.0.0.0:8222"
pid_file: "/etc/door/nats.pid"
write_deadline: "60s"
tls {
  cert_file: "/etc/tls/tls.crt"
  key_file: "/etc/tls/tls.key"
  timeout: 10
}
{{- if .Values.ingress.host }}
# And wss://{{ .Values.ingress.host }}, with the authority {{ print .Values.ingress.tlsSecret .Values.ingress.authority | sha256sum | trunc 8 }}.
websocket {
  listen: "0.0.0.0:8443"
  handshake_timeout: "10s"
  {{- $folder := ternary "/etc/tls" "/etc/web" (empty (include "hub.servesWebItself" .)) }}
  tls {
    cert_file: "{{ $folder }}/tls.crt"
    key_file: "{{ $folder }}/tls.key"
  }
}
{{- end }}
jetstream {
  store_dir: "/store"
  max_file_store: {{ mul .Values.nats.gigabytes 900000000 }}
  max_memory_store: 0
  sync_interval: always
}
accounts {
  include ../door/accounts.conf
}
{{- if gt (int .Values.nats.replicas) 1 }}
cluster {
  name: "fedcore"
  listen: "0.0.0.0:6222"
  no_advertise: true
  routes: [
    {{- range include "hub.nodes" . | splitList "," }}
    "nats://{{ . }}:6222"
    {{- end }}
  ]
  tls {
    cert_file: "/etc/tls/tls.crt"
    key_file: "/etc/tls/tls.key"
    ca_file: "/etc/tls/ca.crt"
    timeout: 10
  }
}
{{- end }}
{{- end }}
