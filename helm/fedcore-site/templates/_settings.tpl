{{/* The worker's. */}}
{{- define "site.settings" -}}
{{- $datasets := dict }}
{{- range $name, $where := .Values.datasets }}
{{- $_ := set $datasets $name (printf "/data/%s/%s" $where.claim ($where.path | default "")) }}
{{- end }}
{{- $name := required "The site has no name. Give the values.yaml that \"fedcore site add\" wrote, with -f." .Values.site }}
{{- $site := dict "name" $name "datasets" $datasets "state" "/cache/state" "cache" "/cache/segments" "policy" .Values.policy }}
{{- if .Values.pool.enabled }}
{{- $_ := set $site "pool" (dict "precision" .Values.pool.precision) }}
{{- end }}
{{- $hosted := dict "login" "/etc/fedcore/login/login.json" "site" $site }}
{{- dict "format" 1 "probes" (dict "host" "0.0.0.0" "port" 8080) "sites" (list $hosted) | toPrettyJson }}
{{- end }}
