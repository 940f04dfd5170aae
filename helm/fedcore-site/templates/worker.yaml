{{- $worker := list $ "worker" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "site.metadata" $worker | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "site.selector" $worker | nindent 6 }}
  template: {{- include "site.pod" $worker | nindent 4 }}
{{- if not .Values.cache.claim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "site.metadata" (list $ "cache") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.gigabytes }}G}
{{- end }}
