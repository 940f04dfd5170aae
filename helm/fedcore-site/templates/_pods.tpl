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

{{/* The models' and the datasets' volumes that a pod mounts, as JSON. The pool has only the datasets that it works on. */}}
{{- define "site.volumes" -}}
{{- $values := (first .).Values }}
{{- $volumes := list }}
{{- if $values.models.claim }}{{ $volumes = list $values.models }}{{ end }}
{{- $names := keys $values.datasets }}
{{- if eq (last .) "pool" }}{{ $names = $values.pool.datasets | default $values.policy.datasets | default $names }}{{ end }}
{{- range $name, $dataset := $values.datasets }}
{{- if has $name $names }}{{ $volumes = append $volumes $dataset }}{{ end }}
{{- end }}
{{- toJson $volumes }}
{{- end }}

{{/* Not empty if the pool mounts a volume that is attached to one node at a time. It takes $. */}}
{{- define "site.sharesOneNode" -}}
{{- if .Values.pool.enabled }}
{{- if eq .Values.cache.accessMode "ReadWriteOnce" }}true{{ end }}
{{- range include "site.volumes" (list $ "pool") | fromJsonArray }}{{ include "site.isOnOneNode" (list $ .) }}{{ end }}
{{- end }}
{{- end }}

{{/* The chart's own variables. It takes $. */}}
{{- define "site.ownEnv" }}
- name: OMP_NUM_THREADS # torch does not see a container's quota
  valueFrom: {resourceFieldRef: {resource: limits.cpu}}
- {name: XDG_CACHE_HOME, value: /cache/downloads}
{{- with .Values.models.claim }}
- {name: FEDCORE_MODELS, value: {{ printf "/data/%s/%s" . $.Values.models.path | quote }}}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- end }}
{{- end }}

{{/* A pod's template. Both kinds see the data and the cache at the same paths, and only the worker has the login. */}}
{{- define "site.pod" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $own := get $values (last .) }}
{{- $isWorker := eq (last .) "worker" }}
{{- $claims := list }}
{{- range include "site.volumes" . | fromJsonArray }}{{ $claims = append $claims .claim }}{{ end }}
{{- $claims = $claims | uniq }}
{{- $mounts := list (dict "name" "settings" "mountPath" "/etc/fedcore/settings" "readOnly" true) }}
{{- $mounts = concat $mounts (list (dict "name" "cache" "mountPath" "/cache") (dict "name" "tmp" "mountPath" "/tmp")) }}
{{- if $isWorker }}{{ $mounts = append $mounts (dict "name" "login" "mountPath" "/etc/fedcore/login" "readOnly" true) }}{{ end }}
{{- range $number, $claim := $claims }}
{{- $mounts = append $mounts (dict "name" (print "data-" $number) "mountPath" (print "/data/" $claim) "readOnly" true) }}
{{- end -}}
metadata:
  labels: {{- include "site.selector" . | nindent 4 }}
  annotations:
    {{- if $isWorker }}
    fedcore.dev/settings: {{ print (include "site.settings" $root) (toJson $values.hub) | sha256sum }}
    kubectl.kubernetes.io/default-container: worker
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
  {{- if include "site.sharesOneNode" $root }}
  {{- /* The pool follows the worker. A new worker follows the pool that holds its volumes, or goes anywhere if none does. */}}
  {{- $beside := include "site.selector" (list $root "worker") | fromYaml }}
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{ ternary (omit $beside "app.kubernetes.io/component") $beside $isWorker | toJson }}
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
      env: {{ include "site.env" (list $values (include "site.ownEnv" $root | fromYamlArray)) }}
      envFrom: {{ toJson $values.envFrom }}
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
      volumeMounts: {{ toJson $mounts }}
    {{- if and $isWorker ($values.console).enabled }}
    {{- $shared := dict "volumeMounts" $mounts "env" (include "site.env" (list $values (include "site.ownEnv" $root | fromYamlArray)) | fromJsonArray) }}
    {{- $command := list "fedcore" "site" "console" "/etc/fedcore/settings/site.yaml" }}
    {{- include "site.console.containers" (list $root $command (set $shared "envFrom" $values.envFrom)) | nindent 4 }}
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
