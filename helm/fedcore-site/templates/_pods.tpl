{{/* Each of these takes (list $ COMPONENT), where that is worker or pool. */}}
{{- define "site.selector" -}}
app.kubernetes.io/name: fedcore-site
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "site.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels: {{- include "site.selector" . | nindent 2 }}
{{- end }}

{{- define "site.beside" -}}
topologyKey: kubernetes.io/hostname
labelSelector:
  matchLabels: {{- include "site.selector" . | nindent 4 }}
{{- end }}

{{/* A pod's template. Both kinds see the data and the cache at the same paths, and only the worker has the login. */}}
{{- define "site.pod" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $own := get $values (last .) }}
{{- $isWorker := eq (last .) "worker" }}
{{- $claims := list $values.models.claim }}
{{- range $values.datasets }}{{ $claims = append $claims .claim }}{{ end }}
{{- $claims = $claims | compact | uniq -}}
metadata:
  labels: {{- include "site.selector" . | nindent 4 }}
  annotations:
    {{- if $isWorker }}
    fedcore.dev/settings: {{ print (include "site.settings" $root) (toJson $values.hub) | sha256sum }}
    {{- end }}
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    supplementalGroups: {{ toJson $values.groups }}
    seccompProfile: {type: RuntimeDefault}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  {{- if and $values.pool.enabled (eq $values.cache.accessMode "ReadWriteOnce") }}
  affinity: # such a volume is on one node at a time
    podAffinity:
      {{- if $isWorker }}
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm: {{- include "site.beside" (list $root "pool") | nindent 12 }}
      {{- else }}
      requiredDuringSchedulingIgnoredDuringExecution:
        - {{- include "site.beside" (list $root "worker") | nindent 10 }}
      {{- end }}
  {{- end }}
  containers:
    - name: {{ last . }}
      image: {{ quote $values.image }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      command: [{{ ternary "fedcore-worker" "fedcore-inference" $isWorker }}, /etc/fedcore/settings/{{ ternary "site.yaml" "pool.json" $isWorker }}]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      resources: {{ toJson $own.resources }}
      env:
        - name: OMP_NUM_THREADS # torch does not see a container's quota
          valueFrom: {resourceFieldRef: {resource: limits.cpu}}
        - {name: XDG_CACHE_HOME, value: /cache/downloads}
        {{- with $values.models.claim }}
        - {name: FEDCORE_MODELS, value: {{ printf "/data/%s/%s" . $values.models.path | quote }}}
        - {name: HF_HUB_OFFLINE, value: "1"}
        {{- end }}
      ports:
        - {name: probes, containerPort: 8080}
      startupProbe: {httpGet: {path: /livez, port: 8080}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
      # A replica that is not ready is stuck on an image. A worker that is not is waiting for its hub.
      livenessProbe:
        httpGet: {path: {{ ternary "/livez" "/readyz" $isWorker }}, port: 8080}
        periodSeconds: 20
        timeoutSeconds: 20
        failureThreshold: 6
      readinessProbe: {httpGet: {path: /readyz, port: 8080}, periodSeconds: 3, timeoutSeconds: 10}
      volumeMounts:
        - {name: settings, mountPath: /etc/fedcore/settings, readOnly: true}
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        {{- if $isWorker }}
        - {name: login, mountPath: /etc/fedcore/login, readOnly: true}
        {{- end }}
        {{- range $number, $claim := $claims }}
        - {name: data-{{ $number }}, mountPath: /data/{{ $claim }}, readOnly: true}
        {{- end }}
  volumes:
    - name: settings
      configMap: {name: {{ $root.Release.Name }}-settings}
    - name: cache
      persistentVolumeClaim: {claimName: {{ $values.cache.claim | default (print $root.Release.Name "-cache") | quote }}}
    - name: tmp
      emptyDir: {}
    {{- if $isWorker }}
    - name: login
      secret: {secretName: {{ $values.loginSecret | default (print $root.Release.Name "-login") | quote }}, defaultMode: 0440}
    {{- end }}
    {{- range $number, $claim := $claims }}
    - name: data-{{ $number }}
      persistentVolumeClaim: {claimName: {{ quote $claim }}, readOnly: true}
    {{- end }}
{{- end }}
