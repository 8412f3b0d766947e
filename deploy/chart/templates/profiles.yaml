{{- with .Values.config.map }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpu-sharing.configMap" $ }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "gpu-sharing.labels" $ | nindent 4 }}
data:
  {{- range $name, $profile := . }}
  {{ quote $name }}: {{ kindIs "string" $profile | ternary $profile (toYaml $profile) | toJson }}
  {{- end }}
{{- end }}
