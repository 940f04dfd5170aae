{{- /* Values that cannot work are refused here, before Helm changes anything. */}}
{{- if not (hasKey .Values "console") }}
{{- fail "--reuse-values keeps an earlier chart's defaults, such as its broker. Use --reset-then-reuse-values." }}
{{- end }}

{{- if .Values.nats.enabled }}
{{- with regexFind ":v?[0-9]+\\.[0-9]+" (regexReplaceAll ".*/" .Values.nats.image "") | trimAll ":v" }}
{{- if semverCompare "<2.14" . }}
{{- fail (printf "nats.image is nats-server %s, which gets no security fixes. Name 2.14 or later, as in --set nats.image=nats:2.15.1-alpine." .) }}
{{- end }}
{{- end }}

{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (print .Release.Name "-nats") }}
{{- $replicas := dig "metadata" "annotations" "fedcore.dev/replicas" "" . }}
{{- if ne $replicas (toString $.Values.nats.replicas) }}
{{- fail (printf "nats.replicas must stay %s, as the streams were made for that many. Install a new hub instead." $replicas) }}
{{- end }}
{{- $claim := (first .spec.volumeClaimTemplates).spec }}
{{- if ne (dig "storageClassName" "" $claim) $.Values.nats.storageClass }}
{{- fail (printf "nats.storageClass must stay %q. For another, back the hub up and restore it into a new installation." (dig "storageClassName" "" $claim)) }}
{{- end }}
{{- $initial := div (include "hub.bytes" $claim.resources.requests.storage) 1000000000 }}
{{- $gigabytes := dig "metadata" "annotations" "fedcore.dev/gigabytes" $initial . | int }}
{{- if lt (int $.Values.nats.gigabytes) $gigabytes }}
{{- fail (printf "nats.gigabytes must be at least %d, as a volume cannot shrink." $gigabytes) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and (not .Values.loginSecret) (or .Values.nats.tlsSecret (not .Values.nats.enabled)) }}
{{- fail "With a broker or a certificate of your own, name a Secret with the hub's login.json as loginSecret." }}
{{- end }}
{{- if and .Values.loginSecret .Values.nats.enabled (not .Values.nats.tlsSecret) }}
{{- fail "loginSecret needs nats.tlsSecret, whose authority it names, or nats.enabled=false." }}
{{- end }}

{{- with .Values.ingress }}
{{- if and .host (or (not $.Values.nats.enabled) (and $.Values.loginSecret (not .tlsSecret))) }}
{{- fail "ingress.host needs the chart's own broker, and with loginSecret also ingress.tlsSecret." }}
{{- end }}
{{- if and .host $.Values.access.from (not .controller) }}
{{- fail "Only its controller can make an Ingress keep to access.from. Set ingress.controller to traefik, haproxy or ingress-nginx, to \"other\" if your own annotations do it, or to \"none\" for a LoadBalancer Service in place of the Ingress." }}
{{- end }}
{{- end }}
