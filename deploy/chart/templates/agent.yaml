apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpu-sharing.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpu-sharing.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu-sharing.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  {{- if .Values.reset }}
  # One busy node must not hold up the others.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 100%}}
  {{- else if eq (dig "type" "" (.Values.updateStrategy | default dict)) "OnDelete" }}
  updateStrategy: {type: OnDelete}
  {{- else }}
  updateStrategy: {{- toYaml (.Values.updateStrategy | default dict) | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "gpu-sharing.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations: {{- include "gpu-sharing.texts" .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "gpu-sharing.placement" (dict "root" .) | nindent 6 }}
      serviceAccountName: {{ include "gpu-sharing.name" . }}
      # NVML and MPS name processes by the node's pids, and the stock plugin is signalled by one.
      hostPID: true
      {{- if .Values.reset }}
      initContainers:
      - name: reset
        args: [reset]
        {{- include "gpu-sharing.agentContainer" . | nindent 8 }}
      containers:
      # Ready means that the node has been reset.
      - name: done
        command: [sleep, infinity]
        {{- include "gpu-sharing.container" (dict "root" .) | nindent 8 }}
        {{- include "gpu-sharing.unprivileged" . | nindent 8 }}
      {{- else }}
      containers:
      - name: agent
        args: [run]
        {{- include "gpu-sharing.agentContainer" . | nindent 8 }}
        ports: [{name: metrics, containerPort: {{ int .Values.port }}}]
        startupProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 30
          timeoutSeconds: 10
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 2
      {{- end }}
      volumes:
      {{- include "gpu-sharing.sharedVolumes" . | nindent 6 }}
      - name: state
        hostPath: {path: /var/lib/gpu-sharing-agent, type: DirectoryOrCreate}
      # The kubelet has this directory here whatever its --root-dir.
      - name: device-plugins
        hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
      # It must exist: with an empty one, GPUs that pods hold would look idle.
      - name: pod-resources
        hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletRootDir | clean | quote }}, type: Directory}
