{{- if .Values.nats.enabled }}
{{- $nats := list $ "nats" }}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (print .Release.Name "-nats") }}
{{- /* The size in the template of the claims cannot change, so grow.yaml enlarges the claims themselves. */}}
{{- $size := printf "%dG" (.Values.nats.initialGigabytes | default .Values.nats.gigabytes | int) }}
{{- with $installed }}{{ $size = (first .spec.volumeClaimTemplates).spec.resources.requests.storage }}{{ end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "hub.metadata" $nats | nindent 2 }}
  annotations:
    fedcore.dev/replicas: {{ quote .Values.nats.replicas }}
    fedcore.dev/gigabytes: {{ quote .Values.nats.gigabytes }}
spec:
  serviceName: {{ .Release.Name }}-nodes
  replicas: {{ .Values.nats.replicas }}
  podManagementPolicy: Parallel # no node is ready without a quorum
  selector:
    matchLabels: {{- include "hub.selector" $nats | nindent 6 }}
  template: {{- include "hub.pod" $nats | nindent 4 }}
      shareProcessNamespace: true # the doorkeeper signals the node
      initContainers:
        - {{- include "hub.program" (list $ "doorkeeper") | nindent 10 }}
            - {name: door, mountPath: /etc/door}
            {{- if gt (int .Values.nats.replicas) 1 }}
            - {name: store, mountPath: /store}
            {{- end }}
          image: {{ quote .Values.operatorImage }}
          restartPolicy: Always
          resources:
            requests: {cpu: 10m, memory: 96Mi}
      containers:
        - name: nats
          image: {{ quote .Values.nats.image }}
          {{- if eq (int .Values.nats.replicas) 1 }}
          # nats-server can neither use nor delete a queue whose files are damaged. So it starts without the queues,
          # which the coordinator creates anew. The tasks stay. In a cluster, the queues are part of Raft's state.
          command: [sh, -c, "rm -rf /store/jetstream/HUB/streams/TASKS/obs; exec nats-server --config /etc/nats/nats.conf"]
          {{- else }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          {{- end }}
          {{- include "hub.confined" . | nindent 10 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- range .Values.nats.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: clients, containerPort: 4222}
            - {name: routes, containerPort: 6222}
          # A node that cannot join the others, or whose store has shut down, is restarted.
          startupProbe:
            httpGet: {scheme: HTTPS, port: 8222, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450 # 15 minutes, as a large store is read through after a crash
          livenessProbe:
            httpGet: {scheme: HTTPS, port: 8222, path: "/healthz?js-enabled-only=true"}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 8222, path: "/healthz?js-server-only=true"}
            periodSeconds: 3
            timeoutSeconds: 10
          resources: {{ toJson .Values.nats.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/nats, readOnly: true}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            - {name: door, mountPath: /etc/door}
            - {name: store, mountPath: /store}
            {{- if include "hub.servesWebItself" . }}
            - {name: web, mountPath: /etc/web, readOnly: true}
            {{- end }}
      volumes: {{- include "hub.volumes" . | nindent 8 }}
        - name: tls
          secret: {secretName: {{ .Values.nats.tlsSecret | default (print .Release.Name "-tls") | quote }}, defaultMode: 0440}
        {{- if include "hub.servesWebItself" . }}
        - name: web
          secret: {secretName: {{ include "hub.webSecret" . | quote }}, defaultMode: 0440}
        {{- end }}
        - name: door
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.nats.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $size }}}
---
# For the hub's own programs. A node is not ready before a coordinator has made the register of sites.
apiVersion: v1
kind: Service
metadata: {{- include "hub.metadata" (list $ "nodes") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "hub.selector" $nats | nindent 4 }}
  ports:
    - {name: clients, port: 4222}
    - {name: routes, port: 6222}
---
apiVersion: v1
kind: Service
metadata: {{- include "hub.metadata" $nats | nindent 2 }}
  annotations: {{ toJson .Values.access.annotations }}
spec:
  {{- with .Values.access }}
  type: {{ .type }}
  {{- if and .from (ne .type "ClusterIP") }}
  externalTrafficPolicy: Local # so that the NetworkPolicy sees a site's own address
  {{- end }}
  {{- if and .from (eq .type "LoadBalancer") }}
  loadBalancerSourceRanges: {{ toJson .from }}
  {{- end }}
  selector: {{- include "hub.selector" $nats | nindent 4 }}
  ports:
    - name: clients
      port: {{ .port }}
      targetPort: 4222
      {{- if eq .type "NodePort" }}
      nodePort: {{ .port }}
      {{- end }}
  {{- end }}
{{- end }}
