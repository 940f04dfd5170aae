{{- /* Enlarges the broker's claims that are smaller than nats.gigabytes. Kubernetes does not do that for a StatefulSet. */}}
{{- if .Values.nats.enabled }}
{{- $bytes := mul .Values.nats.gigabytes 1000000000 }}
{{- $small := list }}
{{- range $node := until (int .Values.nats.replicas) }}
{{- $name := printf "store-%s-nats-%d" $.Release.Name $node }}
{{- with lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $name }}
{{- if lt (include "hub.bytes" .spec.resources.requests.storage | int64) $bytes }}{{ $small = append $small $name }}{{ end }}
{{- else }}
{{- $isRaised := gt (int $.Values.nats.gigabytes) (int ($.Values.nats.initialGigabytes | default $.Values.nats.gigabytes)) }}
{{- if and $isRaised (not (include "hub.seesCluster" $)) }}{{ $small = append $small $name }}{{ end }}
{{- end }}
{{- end }}
{{- with $small }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "persistentvolumeclaims") "resourceNames" . "verbs" (list "patch") }}
{{ include "hub.job" (list $ "grow" (dict "claims" . "gigabytes" $.Values.nats.gigabytes) (list $rule)) }}
{{- end }}
{{- end }}
