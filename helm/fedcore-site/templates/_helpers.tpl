{{/* Not empty if a volume is attached to one node at a time. It takes (list $ {claim, accessMode}). */}}
{{- define "site.isOnOneNode" -}}
{{- $claim := lookup "v1" "PersistentVolumeClaim" (first .).Release.Namespace (last .).claim }}
{{- $modes := list (last .).accessMode | compact | default (dig "spec" "accessModes" list $claim) }}
{{- if not (or (has "ReadWriteMany" $modes) (has "ReadOnlyMany" $modes)) }}true{{ end }}
{{- end }}

{{/* The bytes in a quantity of storage, such as 50G or 1Ti. */}}
{{- define "site.bytes" -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 }}
{{- $units = merge $units (dict "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624) }}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) }}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) | int64 }}
{{- end }}

{{/* A container's env, as JSON: the chart's variables, the proxy, and the user's, which win. It takes (list VALUES OWN). */}}
{{- define "site.env" -}}
{{- $values := first . }}
{{- $own := last . }}
{{- with $values.proxy }}
{{- $own = concat $own (list (dict "name" "HTTPS_PROXY" "value" .) (dict "name" "HTTP_PROXY" "value" .)) }}
{{- end }}
{{- $given := dict }}
{{- range $values.env }}{{ $_ := set $given .name true }}{{ end }}
{{- $kept := list }}
{{- range $own }}{{ if not (hasKey $given .name) }}{{ $kept = append $kept . }}{{ end }}{{ end }}
{{- concat $kept ($values.env | default list) | toJson }}
{{- end }}

{{/* The ports of the proxies that the values spell out, as JSON. */}}
{{- define "site.proxyPorts" -}}
{{- $ports := list }}
{{- range include "site.env" (list . list) | fromJsonArray }}
{{- if and .value (regexMatch "(?i)^(https?|all)_proxy$" .name) }}
{{- $ports = append $ports (regexFind ":[0-9]+/?$" .value | trimAll ":/" | default "80" | atoi) }}
{{- end }}
{{- end }}
{{- uniq $ports | toJson }}
{{- end }}
