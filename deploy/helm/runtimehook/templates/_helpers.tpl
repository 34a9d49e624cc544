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

{{- define "runtimehook.metricsName" -}}
{{ include "runtimehook.fullname" . }}-metrics
{{- end }}

{{- define "runtimehook.rulesName" -}}
{{ include "runtimehook.fullname" . }}-rules
{{- end }}

{{- define "runtimehook.uninstallName" -}}
{{ include "runtimehook.fullname" . | trunc 52 | trimSuffix "-" }}-uninstall
{{- end }}

{{- define "runtimehook.selector" -}}
app.kubernetes.io/name: {{ include "runtimehook.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/*
A scalar as text. Helm reads each number in a values file as a float, and would print 20261227 as 2.0261227e+07.
*/}}
{{- define "runtimehook.text" -}}
{{- if kindIs "string" . }}{{ . }}
{{- else if and (kindIs "float64" .) (ge (float64 .) 9007199254740992.0) }}
{{- fail (printf "Helm has rounded the number %v in your values; put it in quotes" .) }}
{{- else if not (kindIs "invalid" .) }}{{ toJson . }}
{{- end }}
{{- end }}

{{/*
Merges a list of maps into one map of labels or annotations. A later map wins, and null removes a key.
*/}}
{{- define "runtimehook.merged" -}}
{{- $all := dict }}
{{- range $map := . }}
{{- range $key, $value := $map }}
{{- if kindIs "invalid" $value }}{{ $_ := unset $all $key }}
{{- else }}{{ $_ := set $all $key (include "runtimehook.text" $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{/*
Takes (list $ EXTRA): the chart's labels, commonLabels and the map EXTRA. No value can change a label of the selector.
*/}}
{{- define "runtimehook.labelsWith" -}}
{{- $root := first . }}
{{- $ours := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- include "runtimehook.merged" (list $ours $root.Values.commonLabels (last .) (include "runtimehook.selector" $root | fromYaml)) }}
{{- end }}

{{- define "runtimehook.labels" -}}
{{ include "runtimehook.labelsWith" (list . dict) }}
{{- end }}

{{- define "runtimehook.metadata" -}}
name: {{ include "runtimehook.fullname" . | quote }}
labels:
  {{- include "runtimehook.labels" . | nindent 2 }}
{{- end }}

{{- define "runtimehook.podAnnotations" -}}
{{- /* docs/outages.md gives the second key to containerd as tolerate_missing_plugins_annotation. */}}
{{- $ours := dict "runtimehook.io/memory-min" "100%" "tolerate-missing-plugins.noderesource.dev" "true" }}
{{- include "runtimehook.merged" (list $ours .Values.podAnnotations) }}
{{- end }}

{{- define "runtimehook.ownEnv" -}}
- {name: RUNTIMEHOOK_HOST_ROOT, value: /host}
- {name: RUNTIMEHOOK_CONFIG, value: /etc/runtimehook/config.yaml}
- {name: RUNTIMEHOOK_METRICS_ADDRESS, value: ":{{ .Values.metricsPort }}"}
- {name: RUNTIMEHOOK_METRICS_TOKEN_FILE, value: /etc/runtimehook-metrics/token}
- {name: RUNTIMEHOOK_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
{{- if .Values.startupTaint.enabled }}
- {name: RUNTIMEHOOK_STARTUP_TAINT, value: {{ quote .Values.startupTaint.key }} }
{{- end }}
{{- end }}

{{/*
Takes (list VARIABLES LIVE), and keeps the last variable of each name, as kubelet would: Helm 4's server-side apply refuses
a repeated name. A name that LIVE repeats stays repeated, because a client-side patch that removes one entry removes both.
*/}}
{{- define "runtimehook.env" -}}
{{- $live := dict }}
{{- range last . }}
{{- $_ := set $live .name (add1 (get $live .name | default 0)) }}
{{- end }}
{{- $kept := list }}
{{- $seen := dict }}
{{- range reverse (first . | default list) }}
{{- if or (not (hasKey $seen .name)) (gt (get $live .name | default 0 | int) 1) }}
{{- $kept = prepend $kept . }}
{{- $_ := set $seen .name true }}
{{- end }}
{{- end }}
{{- toYaml $kept }}
{{- end }}

{{- define "runtimehook.image" -}}
{{- $image := .Values.image }}
{{- with $image.registry }}{{ . }}/{{ end }}
{{- required "image.repository is empty" $image.repository }}:{{ include "runtimehook.text" $image.tag | default .Chart.AppVersion }}
{{- with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/*
The `affinity` value as JSON, without Fargate and virtual-kubelet nodes, where a DaemonSet's pod would stay Pending.
A node needs to match only one term, so each term gets the two expressions. An empty term matches no node, and stays so.
*/}}
{{- define "runtimehook.affinity" -}}
{{- $real := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- $node := $affinity.nodeAffinity | default dict }}
{{- $required := $node.requiredDuringSchedulingIgnoredDuringExecution | default dict }}
{{- $terms := $required.nodeSelectorTerms | default (list (dict "matchExpressions" $real)) }}
{{- range $term := $terms }}
{{- if or $term.matchExpressions $term.matchFields }}
{{- $_ := set $term "matchExpressions" (concat ($term.matchExpressions | default list) $real | uniq) }}
{{- end }}
{{- end }}
{{- $_ := set $node "requiredDuringSchedulingIgnoredDuringExecution" (set $required "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $node | toJson }}
{{- end }}
