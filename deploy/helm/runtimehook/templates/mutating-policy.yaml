{{- if .Values.mutatingPolicy.enabled }}
{{- $group := "admissionregistration.k8s.io" }}
{{- $version := .Values.mutatingPolicy.apiVersion }}
{{- range $served := list "v1" "v1beta1" }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/%s/MutatingAdmissionPolicy" $group $served) }}
{{- $version = $version | default (printf "%s/%s" $group $served) }}
{{- end }}
{{- end }}
{{- /* `helm template` asks no cluster which kinds it serves, and knows at most its version. */}}
{{- if not $version }}
{{- $kube := .Capabilities.KubeVersion.Version }}
{{- if semverCompare "<1.34.0-0" $kube }}
{{- fail (printf "mutatingPolicy needs Kubernetes 1.34 or newer, and Helm is rendering for %s. If your cluster is newer, set mutatingPolicy.apiVersion or pass --kube-version" $kube) }}
{{- end }}
{{- $version = printf "%s/%s" $group (semverCompare ">=1.36.0-0" $kube | ternary "v1" "v1beta1") }}
{{- end }}
# Gives the scheduler the count for each container that would get exclusive CPUs by annotation.
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  matchConditions:
    # A mirror must stay like its static pod.
    - name: annotated
      expression: >-
        has(object.metadata.annotations) && !('kubernetes.io/config.mirror' in object.metadata.annotations) &&
        object.metadata.annotations.exists(key, key == 'runtimehook.io/cpuset' || key.startsWith('cpuset.runtimehook.io/'))
  mutations:
    {{- range $list := list "initContainers" "containers" }}
    {{- range $side := list "requests" "limits" }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          dyn(object).spec.?{{ $list }}.orValue([]).transformList(index, one,
            object.metadata.annotations[?('cpuset.runtimehook.io/' + one.name)]
              .or(object.metadata.annotations[?'runtimehook.io/cpuset']).orValue('').trim().lowerAscii() == 'exclusive' &&
            one.?resources.?limits.?cpu.orValue('').matches('^[1-9][0-9]*$') &&
            one.resources.?requests.?cpu.orValue('') == one.resources.limits.cpu &&
            !('runtimehook.io/exclusive-cpus' in one.resources.limits),
            JSONPatch{
              op: 'add',
              path: '/spec/{{ $list }}/' + string(index) + '/resources/{{ $side }}/runtimehook.io~1exclusive-cpus',
              value: one.resources.limits.cpu
            })
    {{- end }}
    {{- end }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "runtimehook.fullname" . | quote }}
{{- end }}
