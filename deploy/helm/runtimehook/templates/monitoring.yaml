{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "runtimehook.fullname" . | quote }}
  labels:
    {{- include "runtimehook.labelsWith" (list . .Values.podMonitor.additionalLabels) | nindent 4 }}
  namespace: {{ quote .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "runtimehook.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # Otherwise each series would name the daemon's own pod, not the one that it is about.
      honorLabels: true
      {{- with .Values.podMonitor.interval }}
      interval: {{ quote . }}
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
  name: {{ include "runtimehook.fullname" . | quote }}
  labels:
    {{- include "runtimehook.labelsWith" (list . .Values.prometheusRule.additionalLabels) | nindent 4 }}
  namespace: {{ quote .Release.Namespace }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- /* `helm upgrade --reuse-values` from an earlier release has no `dashboard` key. */}}
{{- if (.Values.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" (include "runtimehook.fullname" .) | quote }}
  labels:
    {{- $labels := merge (dict) (.Values.dashboard.additionalLabels | default dict) (dict "grafana_dashboard" "1") }}
    {{- include "runtimehook.labelsWith" (list . $labels) | nindent 4 }}
  namespace: {{ quote .Release.Namespace }}
data:
  runtimehook.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
