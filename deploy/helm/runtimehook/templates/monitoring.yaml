{{- if .Values.podMonitor.enabled }}
{{- /*
The token that Prometheus shows to the daemons. The cluster's token controller fills the Secret, because a template cannot
keep a random value under Argo CD. The account has no rights. It does not list the Secret, so the cleaner of unused tokens
leaves that alone.
*/}}
{{- $name := include "runtimehook.metricsName" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
  namespace: {{ quote .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
---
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
      authorization:
        credentials: {name: {{ quote $name }}, key: token}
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
  {{- .Files.Get "alerts.yaml" | replace "docs/outages.md" (.Values.prometheusRule.runbookUrl | default "docs/outages.md") | nindent 2 }}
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
