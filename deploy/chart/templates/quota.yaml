{{- if hasPrefix "system-" (.Values.priorityClassName | default "") }}
# GKE admits a critical pod outside kube-system only where a quota covers it. This one is no real limit.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "gpu-sharing.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpu-sharing.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
