{{- if .Values.admissionPolicy }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "gpu-sharing.clusterName" . }}
  labels: {{- include "gpu-sharing.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
  - name: is-the-agent
    expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpu-sharing.name" . }}"
  validations:
  - message: gpu-sharing-agent may change only the Node that its pod runs on
    reason: Forbidden
    expression: >-
      request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("") == object.metadata.name
  - message: gpu-sharing-agent may change only the labels and annotations that start with gpu-sharing-agent/
    reason: Forbidden
    expression: >-
      object.spec == oldObject.spec &&
      object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
      object.metadata.?finalizers == oldObject.metadata.?finalizers &&
      [
        [object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
        [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]
      ].all(pair, pair.all(side, side.all(key,
        key.startsWith("gpu-sharing-agent/") || pair[0][?key] == pair[1][?key]
      )))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "gpu-sharing.clusterName" . }}
  labels: {{- include "gpu-sharing.labels" . | nindent 4 }}
spec:
  policyName: {{ include "gpu-sharing.clusterName" . }}
  validationActions: [Deny]
{{- end }}
