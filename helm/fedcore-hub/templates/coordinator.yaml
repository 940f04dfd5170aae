{{- define "hub.coordinator.env" }}
- {name: OMP_NUM_THREADS, value: "1"} # so that a replica on another node gives the same sums
{{- if .Values.models.claim }}
- {name: FEDCORE_MODELS, value: {{ print "/models/" .Values.models.path | quote }}}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- end }}
{{- end }}

{{- $coordinator := list $ "coordinator" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hub.metadata" $coordinator | nindent 2 }}
spec:
  replicas: {{ .Values.coordinator.replicas }}
  selector:
    matchLabels: {{- include "hub.selector" $coordinator | nindent 6 }}
  template: {{- include "hub.pod" $coordinator | nindent 4 }}
      {{- if and .Values.models.claim (include "hub.isOnOneNode" (list $ .Values.models)) }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "hub.selector" $coordinator | nindent 18 }}
      {{- end }}
      containers:
        - {{- include "hub.program" $coordinator | nindent 10 }}
            {{- if .Values.models.claim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
          image: {{ quote .Values.image }}
          resources: {{ toJson .Values.coordinator.resources }}
          env: {{ include "hub.env" (list .Values (include "hub.coordinator.env" . | fromYamlArray)) }}
          envFrom: {{ toJson .Values.envFrom }}
      volumes: {{- include "hub.volumes" . | nindent 8 }}
        {{- with .Values.models.claim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
