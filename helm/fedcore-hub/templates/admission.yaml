{{- /* The policy of k8s/crd.yaml, for this namespace alone. Helm takes nothing but CRDs from crds/. */}}
{{- if and .Values.operator.enabled .Values.operator.admissionPolicy (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $name := printf "known-fields.%s.%s.fedcore.dev" .Release.Name .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}}
spec: {{ .Files.Get "files/known-fields.yaml" | fromYaml | toJson }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
{{- end }}
