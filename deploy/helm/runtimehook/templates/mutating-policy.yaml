{{- if (.Values.mutatingPolicy).enabled }}
{{- $version := include "runtimehook.admissionVersion" . }}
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
    - name: enforcing
      expression: {{ (include "runtimehook.configFacts" . | fromYaml).anyEnforce | quote }}
  variables:
    - name: patches
      expression: >-
        {{- range $list := list "initContainers" "containers" }}
        {{- range $side := list "requests" "limits" }}
        dyn(object).spec.?{{ $list }}.orValue([]).transformList(index, one,
          one.name != 'runtimehook-wait' &&
          object.metadata.annotations[?('cpuset.runtimehook.io/' + one.name)]
            .or(object.metadata.annotations[?'runtimehook.io/cpuset']).orValue('').trim().lowerAscii() == 'exclusive' &&
          one.?resources.?limits.?cpu.orValue('').matches('^[1-9][0-9]*$') &&
          one.resources.?requests.?cpu.orValue('') == one.resources.limits.cpu &&
          !('runtimehook.io/exclusive-cpus' in one.resources.limits),
          ['/spec/{{ $list }}/' + string(index) + '/resources/{{ $side }}', string(one.resources.limits.cpu)]) +
        {{- end }}
        {{- end }}
        []
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.patches.map(one, JSONPatch{op: 'add', path: one[0] + '/runtimehook.io~1exclusive-cpus', value: one[1]}) +
          {{ include "runtimehook.cel.note" "(size(variables.patches) > 0 ? ['resource'] : [])" }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "runtimehook.fullname" . | quote }}
{{- end }}
