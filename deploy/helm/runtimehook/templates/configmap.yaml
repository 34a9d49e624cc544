apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
  namespace: {{ quote .Release.Namespace }}
data:
  config.yaml: |
    {{- toYaml (.Values.config | default dict) | nindent 4 }}
