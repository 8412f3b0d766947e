{{/* Short enough for the longest suffix. */}}
{{- define "gpu-sharing.name" -}}
{{- ternary .Release.Name (printf "%s-agent" .Release.Name) (hasSuffix "agent" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{/* For objects outside the namespace, which releases of one name in two namespaces must not share. */}}
{{- define "gpu-sharing.clusterName" -}}
{{ include "gpu-sharing.name" . }}.{{ .Release.Namespace }}
{{- end -}}

{{/*
Consent to end work is part of the name. Pods get new profiles at once and a new onBusy only in their turn, so with
one name, an upgrade that took consent back would have its profiles applied with that consent.
*/}}
{{- define "gpu-sharing.configMap" -}}
{{- if .Values.config.map -}}
{{ include "gpu-sharing.name" . }}-profiles
{{- if and (has .Values.onBusy (list "drain" "force")) (not .Values.observe) }}-{{ .Values.onBusy }}{{ end }}
{{- else -}}
{{ .Values.config.name | default "" }}
{{- end -}}
{{- end -}}

{{/* No version here: a new one would make every pod out of date. */}}
{{- define "gpu-sharing.labels" -}}
app.kubernetes.io/name: gpu-sharing-agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Helm reads the numbers in a values file as floats, and would print 20260101 as 2.0260101e+07. */}}
{{- define "gpu-sharing.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{- define "gpu-sharing.texts" -}}
{{- $texts := dict -}}
{{- range $key, $value := . }}{{ $_ := set $texts $key (include "gpu-sharing.text" $value) }}{{ end -}}
{{- toYaml $texts -}}
{{- end -}}
