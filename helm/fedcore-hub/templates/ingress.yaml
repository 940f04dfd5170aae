{{- with .Values.ingress }}
{{- if .host }}
{{- if or (not $.Values.nats.enabled) (and $.Values.loginSecret (not .tlsSecret)) }}
{{- fail "ingress.host needs the chart's own broker, and with loginSecret also ingress.tlsSecret." }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "hub.metadata" (list $ "web") | nindent 2 }}
spec:
  selector: {{- include "hub.selector" (list $ "nats") | nindent 4 }}
  ports:
    - {name: https, appProtocol: https, port: 443, targetPort: 8443}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "hub.metadata" (list $ "web") | nindent 2 }}
  {{- $nginx := dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
  annotations: {{ merge (deepCopy .annotations) $nginx | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ .tlsSecret | default (print $.Release.Name "-web") | quote }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-web, port: {name: https}}
{{- end }}
{{- end }}
