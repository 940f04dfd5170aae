{{/* The site.yaml that "fedcore site run" reads on a machine without Kubernetes too. */}}
{{- define "site.settings" -}}
{{- $datasets := dict }}
{{- range $name, $given := .Values.datasets }}
{{- $path := printf "/data/%s/%s" $given.claim ($given.path | default "") }}
{{- $_ := set $datasets $name (merge (dict "path" $path) (omit $given "claim" "path" "accessMode")) }}
{{- end }}
{{- $name := required "The site has no name. Give the values.yaml that \"fedcore site add\" wrote, with -f." .Values.site }}
{{- $site := dict "format" 1 "name" $name "credentials" "/etc/fedcore/login/login.json" "datasets" $datasets }}
{{- $site = merge $site (dict "state" "/cache/state" "cache" "/cache/segments" "probes" (dict "host" "0.0.0.0" "port" 8080)) }}
{{- $_ := set $site "policy" .Values.policy }}
{{- with .Values.proxy }}{{ $_ := set $site "proxy" . }}{{ end }}
{{- with .Values.models.claim }}{{ $_ := set $site "models" (printf "/data/%s/%s" . $.Values.models.path) }}{{ end }}
{{- if .Values.pool.enabled }}{{ $_ := set $site "pool" (dict "precision" .Values.pool.precision) }}{{ end }}
{{- toPrettyJson $site }}
{{- end }}
