{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.additionalLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "runtimehook.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # Otherwise each series would name the daemon's own pod, not the one that it is about.
      honorLabels: true
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: runtimehook}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- range .Values.podMonitor.relabelings }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.additionalLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  namespace: {{ .Release.Namespace }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
