{{/*
The API version in which the cluster serves MutatingAdmissionPolicy, or nothing. `helm template` asks no cluster which
kinds it serves, and knows at most its version, so there the policies need --api-versions or a value of mutatingPolicy.
*/}}
{{- define "runtimehook.admissionVersion" -}}
{{- $group := "admissionregistration.k8s.io" }}
{{- $version := (.Values.mutatingPolicy).apiVersion | default "" }}
{{- range $served := list "v1" "v1beta1" }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/%s/MutatingAdmissionPolicy" $group $served) }}
{{- $version = $version | default (printf "%s/%s" $group $served) }}
{{- end }}
{{- end }}
{{- if and (not $version) (.Values.mutatingPolicy).enabled }}
{{- $kube := .Capabilities.KubeVersion.Version }}
{{- if semverCompare "<1.34.0-0" $kube }}
{{- fail (printf "mutatingPolicy needs Kubernetes 1.34 or newer, and Helm is rendering for %s. If your cluster is newer, set mutatingPolicy.apiVersion or pass --kube-version" $kube) }}
{{- end }}
{{- $version = printf "%s/%s" $group (semverCompare ">=1.36.0-0" $kube | ternary "v1" "v1beta1") }}
{{- end }}
{{- $version }}
{{- end }}

{{/*
What the config lets admission count on, as YAML. It reads the words as the daemon does.
  enforces:   the top level is in `mode: enforce`
  anyEnforce: so is the top level or some node group
  advertises: some node offers the resource
  reports:    every node sets the pods' conditions, so that a readiness gate can open
*/}}
{{- define "runtimehook.configFacts" -}}
{{- $top := .Values.config | default dict }}
{{- $on := list "true" "yes" "on" "always" }}
{{- $facts := dict "anyEnforce" false "advertises" false "reports" true }}
{{- range $index, $group := prepend ($top.nodeGroups | default list) $top }}
{{- $enforces := ne (get (hasKey $group "mode" | ternary $group $top) "mode" | toString | trim | lower) "observe" }}
{{- $cluster := get (hasKey $group "cluster" | ternary $group $top) "cluster" | default dict }}
{{- if eq $index 0 }}{{ $_ := set $facts "enforces" $enforces }}{{ end }}
{{- if $enforces }}{{ $_ := set $facts "anyEnforce" true }}{{ end }}
{{- if has ($cluster.advertise | toString | trim | lower) $on }}{{ $_ := set $facts "advertises" true }}{{ end }}
{{- if not (has ($cluster.conditions | toString | trim | lower) $on) }}{{ $_ := set $facts "reports" false }}{{ end }}
{{- end }}
{{- toYaml $facts }}
{{- end }}

{{/* CEL for a value that is a list, or one item written without the brackets. */}}
{{- define "runtimehook.cel.items" -}}
(type({{ . }}) == list ? {{ . }} : [{{ . }}])
{{- end }}

{{/* Takes (list NAME GLOBS), and gives CEL for whether the name matches one of the globs. */}}
{{- define "runtimehook.cel.matches" -}}
{{ include "runtimehook.cel.items" (last .) }}.exists(glob, {{ first . }} == glob || {{ first . }}.matches('^' + glob.replace('.', r'\.').replace('*', '.*').replace('?', '.').replace('[!', '[^') + '$'))
{{- end }}

{{/* Takes CEL for a list of the parts that are being added, and gives the patches that note them on the pod. */}}
{{- define "runtimehook.cel.note" -}}
(size({{ . }}) == 0 ? [] : (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {} }]) + [JSONPatch{op: 'add', path: '/metadata/annotations/runtimehook.io~1added', value: (object.metadata.?annotations[?'runtimehook.io/added'].orValue('').split(',').filter(part, part != '' && !(part in {{ . }})) + {{ . }}).join(',')}])
{{- end }}
