{{- /* Values that cannot work are refused here, before Helm changes anything. */}}
{{- if not (hasKey .Values "console") }}
{{- fail "--reuse-values keeps an earlier chart's defaults, such as working without approval. Use --reset-then-reuse-values." }}
{{- end }}

{{- range .Values.pool.datasets }}
{{- if not (hasKey $.Values.datasets .) }}
{{- fail (printf "pool.datasets names %q, which is not among the datasets." .) }}
{{- end }}
{{- end }}

{{- if not .Values.cache.claim }}
{{- with (lookup "v1" "PersistentVolumeClaim" .Release.Namespace (print .Release.Name "-cache")).spec }}
{{- $cache := $.Values.cache }}
{{- if lt (mul $cache.gigabytes 1000000000) (include "site.bytes" .resources.requests.storage | int64) }}
{{- fail (printf "cache.gigabytes must not be less than the volume's %s, as a volume cannot shrink." .resources.requests.storage) }}
{{- end }}
{{- if or (not (has $cache.accessMode .accessModes)) (and $cache.storageClass (ne $cache.storageClass (.storageClassName | default ""))) }}
{{- fail "cache.accessMode and cache.storageClass cannot change. Copy the cache, which holds the audit log and the spent budget, into a new claim, and name that as cache.claim." }}
{{- end }}
{{- end }}
{{- end }}
