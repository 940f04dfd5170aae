{{- /* The Ingress API can say neither that a backend speaks HTTPS nor who may connect, so each controller has its own annotations. */}}
{{- define "hub.controllers" }}
{{- $from := join "," .Values.access.from | quote }}
traefik:
  always: {traefik.ingress.kubernetes.io/router.tls: "true"}
  limit: {traefik.ingress.kubernetes.io/router.middlewares: {{ include "hub.inTraefik" . }}}
haproxy:
  always: {haproxy.org/server-ssl: "true"}
  limit: {haproxy.org/allow-list: {{ $from }}}
ingress-nginx:
  always: {nginx.ingress.kubernetes.io/backend-protocol: HTTPS}
  limit: {nginx.ingress.kubernetes.io/whitelist-source-range: {{ $from }}}
{{- end }}

{{- define "hub.inTraefik" }}{{ printf "%s-%s-web@kubernetescrd" .Release.Namespace .Release.Name | quote }}{{ end }}

{{- $web := list $ "web" }}
{{- $from := .Values.access.from }}
{{- with .Values.ingress }}
{{- if .host }}
apiVersion: v1
kind: Service
metadata: {{- include "hub.metadata" $web | nindent 2 }}
  {{- if eq .controller "none" }}
  annotations: {{ toJson .annotations }}
  {{- else if eq .controller "traefik" }}
  annotations:
    traefik.ingress.kubernetes.io/service.serversscheme: https
    traefik.ingress.kubernetes.io/service.serverstransport: {{ include "hub.inTraefik" $ }}
  {{- end }}
spec:
  {{- if eq .controller "none" }}
  type: LoadBalancer
  {{- with $from }}
  externalTrafficPolicy: Local # so that the NetworkPolicy sees a site's own address
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  {{- end }}
  selector: {{- include "hub.selector" (list $ "nats") | nindent 4 }}
  ports:
    - {name: https, appProtocol: https, port: 443, targetPort: 8443}

{{- if ne .controller "none" }}
{{- $annotations := deepCopy .annotations }}
{{- $chosen := .controller }}
{{- range $name, $words := include "hub.controllers" $ | fromYaml }}
{{- if or (eq $name $chosen) (not $chosen) }}{{ $annotations = merge $annotations $words.always }}{{ end }}
{{- if and (eq $name $chosen) $from }}
{{- range $key, $limit := $words.limit }}
{{- /* Traefik applies all of a list of middlewares. For the others, a second list would let more in. */}}
{{- $_ := set $annotations $key (ternary (list $limit (get $annotations $key) | compact | join ",") $limit (eq $name "traefik")) }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "hub.metadata" $web | nindent 2 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ include "hub.webSecret" $ | quote }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-web, port: {name: https}}
{{- end }}

{{- if eq .controller "traefik" }}
---
apiVersion: traefik.io/v1alpha1
kind: ServersTransport
metadata: {{- include "hub.metadata" $web | nindent 2 }}
spec:
  serverName: {{ include "hub.service" $ }}
  rootCAsSecrets: [{{ $.Values.nats.tlsSecret | default (print $.Release.Name "-tls") | quote }}]
{{- with $from }}
---
apiVersion: traefik.io/v1alpha1
kind: Middleware
metadata: {{- include "hub.metadata" $web | nindent 2 }}
spec:
  ipAllowList: {sourceRange: {{ toJson . }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
