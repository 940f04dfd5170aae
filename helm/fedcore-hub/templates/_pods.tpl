{{/* Each of these takes (list $ COMPONENT). */}}
{{- define "hub.selector" -}}
app.kubernetes.io/name: fedcore-hub
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "hub.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels: {{- include "hub.selector" . | nindent 2 }}
{{- end }}

{{/* A pod's template, up to its containers. Pods are replaced when their settings change. */}}
{{- define "hub.pod" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
metadata:
  labels: {{- include "hub.selector" . | nindent 4 }}
  annotations:
    fedcore.dev/settings: {{ include (print "hub.settings." (last .)) $root | sha256sum }}
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
spec:
  automountServiceAccountToken: {{ eq (last .) "operator" }}
  {{- include "hub.placed" (list $root $own) | nindent 2 }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "hub.selector" . | nindent 10 }}
{{- end }}

{{/* Who a pod runs as, and where. It takes (list $ VALUES), where those are its component's. */}}
{{- define "hub.placed" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{- define "hub.confined" -}}
imagePullPolicy: {{ .Values.imagePullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A container that runs fedcore-COMPONENT. */}}
{{- define "hub.program" -}}
name: {{ last . }}
command: [fedcore-{{ last . }}, /etc/fedcore/settings/{{ last . }}.json]
{{ include "hub.confined" (first .) }}
ports:
  - {name: probes, containerPort: 8080}
startupProbe: {httpGet: {path: /livez, port: 8080}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
livenessProbe: {httpGet: {path: /livez, port: 8080}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: 8080}, periodSeconds: 3, timeoutSeconds: 10}
volumeMounts:
  - {name: settings, mountPath: /etc/fedcore/settings, readOnly: true}
  - {name: login, mountPath: /etc/fedcore/login, readOnly: true}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "hub.volumes" -}}
- name: settings
  configMap: {name: {{ .Release.Name }}-settings}
- name: login
  secret: {secretName: {{ .Values.loginSecret | default (print .Release.Name "-login") | quote }}, defaultMode: 0440}
- name: tmp
  emptyDir: {}
{{- end }}
