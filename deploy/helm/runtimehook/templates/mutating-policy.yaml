{{- if .Values.mutatingPolicy.enabled }}
{{- $group := "admissionregistration.k8s.io" }}
{{- $version := .Capabilities.APIVersions.Has (printf "%s/v1/MutatingAdmissionPolicy" $group) | ternary "v1" "v1beta1" }}
# Gives the scheduler the count for each container that would get exclusive CPUs by annotation.
apiVersion: {{ $group }}/{{ $version }}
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
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "runtimehook.fullname" . }}
{{- end }}
