{{- define "runtimehook.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "runtimehook.fullname" -}}
{{- $name := include "runtimehook.name" . }}
{{- $both := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $both | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "runtimehook.account" -}}
{{ .Values.serviceAccount.name | default (include "runtimehook.fullname" .) }}
{{- end }}

{{- define "runtimehook.selector" -}}
app.kubernetes.io/name: {{ include "runtimehook.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "runtimehook.labels" -}}
{{ include "runtimehook.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "runtimehook.metadata" -}}
name: {{ include "runtimehook.fullname" . }}
labels:
  {{- include "runtimehook.labels" . | nindent 2 }}
{{- end }}
