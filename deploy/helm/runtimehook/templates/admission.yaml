{{- $values := .Values.admission | default dict }}
{{- $version := include "runtimehook.admissionVersion" . }}
{{- $config := include "runtimehook.configFacts" . | fromYaml }}
{{- $protects := dig "enabled" true $values }}
{{- $counts := (.Values.mutatingPolicy).enabled | default false }}
{{- if and $version $config.enforces (or $protects $counts) }}
{{- $name := include "runtimehook.rulesName" . }}
{{- $resource := "'runtimehook.io/exclusive-cpus'" }}
# The API server runs this once for each ResourceRule and new pod. If the rule requires its cpuset, it adds the parts that
# keep the pod from running off its CPUs. It adds only a part that is absent, and notes each in runtimehook.io/added.
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  paramKind: {apiVersion: runtimehook.io/v1, kind: ResourceRule}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # A policy sees no node, so it cannot follow nodeLabels.
    - name: rule-pins-in-this-namespace
      expression: >-
        has(dyn(params).spec.cpuset) && !has(dyn(params).spec.match.nodeLabels) &&
        {{ include "runtimehook.cel.matches" (list "request.namespace" "dyn(params).spec.match.?namespaces.orValue('*')") }}
  variables:
    - {name: rule, expression: dyn(params).spec}
    - {name: match, expression: variables.rule.match}
    - {name: spec, expression: dyn(object).spec}
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: containers, expression: "variables.spec.?initContainers.orValue([]) + variables.spec.containers"}
    # A mirror must stay like its static pod. Nothing could end a wait in the daemon's own pods, or on Windows. Under
    # Kata or gVisor nothing could either, and a policy sees only the name of a RuntimeClass.
    - name: eligible
      expression: >-
        !('kubernetes.io/config.mirror' in variables.annotations) &&
        variables.spec.?os.name.orValue('linux') == 'linux' &&
        !(request.namespace == {{ quote .Release.Namespace }} && variables.spec.?serviceAccountName.orValue('') in
          {{ list (include "runtimehook.account" .) (include "runtimehook.uninstallName" .) | toJson }}) &&
        (variables.spec.?runtimeClassName.orValue('runc').matches('^(runc|crun|nvidia(-cdi|-legacy|-experimental)?)$') ||
          variables.spec.runtimeClassName in {{ $values.runtimeClasses | default list | toJson }})
    # The API server works out the QoS class only after admission. It counts the pod's own resources if there are any.
    - name: podLevel
      expression: >-
        ['requests', 'limits'].exists(side, variables.spec.?resources[?side].orValue({}).exists(key, key in ['cpu', 'memory']))
    - name: amounts
      expression: >-
        (variables.podLevel ? [variables.spec] : variables.containers).map(one,
          ['cpu', 'memory'].map(key, ['requests', 'limits'].map(side, quantity(one.?resources[?side][?key].orValue('0')))))
    - name: qos
      expression: >-
        variables.amounts.all(one, one.all(pair, sign(pair[0]) == 0 && sign(pair[1]) == 0)) ? 'besteffort' :
        variables.amounts.all(one, one.all(pair, sign(pair[1]) > 0 && pair[0].compareTo(pair[1]) == 0)) ? 'guaranteed' :
        'burstable'
    - name: matches
      expression: >-
        variables.match.?labels.orValue({}).all(key, key in object.metadata.?labels.orValue({}) &&
          {{ include "runtimehook.cel.matches" (list "object.metadata.labels[key]" "variables.match.labels[key]") }}) &&
        (!has(variables.match.priorityClasses) || variables.spec.?priorityClassName.orValue('') != '' &&
          {{ include "runtimehook.cel.matches" (list "variables.spec.priorityClassName" "variables.match.priorityClasses") }}) &&
        (!has(variables.match.qosClasses) ||
          {{ include "runtimehook.cel.items" "variables.match.qosClasses" }}.exists(one, one.lowerAscii() == variables.qos))
    - name: cpuset
      expression: "type(variables.rule.cpuset) == string ? variables.rule.cpuset.trim().lowerAscii() : 'a list'"
    # A required setting that only exclusive CPUs can give makes those required too.
    - name: requires
      expression: >-
        {{ $protects }} &&
        {{ include "runtimehook.cel.items" "variables.rule.?require.orValue([])" }}.exists(text, text.split(',').exists(word,
          word.trim() == 'cpuset' ||
          word.trim() in ['cpuIsolation', 'cpu-isolation'] && variables.rule.?cpuIsolation.orValue('pods') != 'pods' ||
          word.trim() in ['wholeCores', 'whole-cores'] && variables.rule.?wholeCores.orValue(false) ||
          word.trim() in ['nearDevices', 'near-devices'] && variables.rule.?nearDevices.orValue(false)))
    # The containers that the rule can pin. One with no CPU request of its own has its pod's.
    - name: pinned
      expression: >-
        variables.cpuset == 'shared' || variables.rule.?ignore.orValue(false) || !variables.eligible || !variables.matches ? [] :
        variables.containers.filter(one, one.name != 'runtimehook-wait' &&
          {{ include "runtimehook.cel.matches" (list "one.name" "variables.match.?containers.orValue('*')") }} &&
          (variables.cpuset != 'exclusive' ||
            one.?resources.requests.cpu.or(variables.spec.?resources.requests.cpu).orValue('').matches('^[1-9][0-9]*$')))
    # Those that get the resource. Containers that share their pod's request share one grant, which is counted once.
    - {name: sharing, expression: "variables.pinned.filter(one, !one.?resources.requests.cpu.hasValue())"}
    - name: counted
      expression: >-
        !{{ $config.advertises }} || variables.cpuset != 'exclusive' || !(variables.requires || {{ $counts }}) ? [] :
        (size(variables.sharing) == 0 ? variables.pinned :
          variables.containers.exists(one, {{ $resource }} in one.?resources.limits.orValue({})) ? [] :
          [variables.sharing[size(variables.sharing) - 1]])
        .filter(one, !({{ $resource }} in one.?resources.limits.orValue({}))).map(one, one.name)
    - name: guarded
      expression: >-
        size(variables.pinned) > 0 && variables.requires && variables.annotations[?'runtimehook.io/released'].orValue('') != 'true'
    # The gate is about the containers that keep running, so it might never open if only an init container is pinned.
    - name: pinsALastingOne
      expression: >-
        variables.pinned.exists(one, one.?restartPolicy.orValue('') == 'Always' ||
          variables.spec.containers.exists(other, other.name == one.name))
    - name: parts
      expression: >-
        (size(variables.counted) > 0 ? ['resource'] : []) +
        (variables.guarded && {{ $config.reports }} && variables.pinsALastingOne &&
          !variables.spec.?readinessGates.orValue([]).exists(one, one.conditionType == 'runtimehook.io/Required') ? ['gate'] : []) +
        (variables.guarded &&
          !(variables.containers + variables.spec.?volumes.orValue([])).exists(one, one.name == 'runtimehook-wait') ? ['wait'] : []) +
        (variables.guarded && {{ $values.requiredPlugins | default false }} &&
          !variables.annotations.exists(key, key.startsWith('required-plugins.noderesource.dev')) ? ['required-plugins'] : [])
    # A copy of a pinned container's CPU and memory keeps the QoS class and the pod's total, and passes the same LimitRange.
    # Under pod-level resources it needs only the CPU, without which kubelet would take the pod's limit for its request.
    - {name: model, expression: "variables.pinned[size(variables.pinned) - 1].?resources.orValue({})"}
    - name: waitResources
      expression: >-
        variables.model.transformMap(side, amounts, side in ['requests', 'limits'],
          amounts.transformMap(key, amount, key == 'cpu' || key == 'memory' && !variables.podLevel,
            key == 'memory' && quantity(variables.model.?limits.memory.orValue('64Mi')).isLessThan(quantity('64Mi')) ? '64Mi' : amount))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.parts) == 0 ? [] :
          {{- range $list := list "initContainers" "containers" }}
          {{- range $side := list "requests" "limits" }}
          variables.spec.?{{ $list }}.orValue([]).transformList(index, one,
            one.name in variables.counted && !one.?resources.{{ $side }}.hasValue(),
            JSONPatch{op: 'add', path: '/spec/{{ $list }}/' + string(index) + '/resources/{{ $side }}', value: {} }) +
          variables.spec.?{{ $list }}.orValue([]).transformList(index, one, one.name in variables.counted, JSONPatch{
            op: 'add',
            path: '/spec/{{ $list }}/' + string(index) + '/resources/{{ $side }}/runtimehook.io~1exclusive-cpus',
            value: one.?resources.requests.cpu.or(variables.spec.?resources.requests.cpu).value()
          }) +
          {{- end }}
          {{- end }}
          {{- range $list, $part := dict "readinessGates" "gate" "initContainers" "wait" "volumes" "wait" }}
          ('{{ $part }}' in variables.parts && !has(variables.spec.{{ $list }}) ? [JSONPatch{op: 'add', path: '/spec/{{ $list }}', value: []}] : []) +
          {{- end }}
          ('gate' in variables.parts ?
            [JSONPatch{op: 'add', path: '/spec/readinessGates/-', value: {'conditionType': 'runtimehook.io/Required'} }] : []) +
          ('wait' in variables.parts ? [
            JSONPatch{op: 'add', path: '/spec/initContainers/0', value: {
              'name': dyn('runtimehook-wait'),
              'image': dyn({{ $values.waitImage | default (include "runtimehook.image" .) | toJson }}),
              'imagePullPolicy': dyn('IfNotPresent'),
              'args': dyn(['wait'{{ with $values.waitTimeoutSeconds }}, '--timeout={{ int . }}s'{{ end }}]),
              'resources': dyn(variables.waitResources),
              'volumeMounts': dyn([{'name': dyn('runtimehook-wait'), 'mountPath': dyn('/run/runtimehook-wait'), 'readOnly': dyn(true)}]),
              'securityContext': dyn({
                'runAsNonRoot': dyn(true),
                'runAsUser': dyn(65534),
                'readOnlyRootFilesystem': dyn(true),
                'allowPrivilegeEscalation': dyn(false),
                'capabilities': dyn({'drop': ['ALL']}),
                'seccompProfile': dyn({'type': 'RuntimeDefault'})
              })
            } },
            JSONPatch{op: 'add', path: '/spec/volumes/-', value: {
              'name': dyn('runtimehook-wait'),
              'downwardAPI': dyn({'items': [{
                'path': dyn('released'),
                'fieldRef': dyn({'fieldPath': "metadata.annotations['runtimehook.io/released']"})
              }]})
            } }
          ] : []) +
          {{ include "runtimehook.cel.note" "variables.parts" }} +
          ('required-plugins' in variables.parts ?
            [JSONPatch{op: 'add', path: '/metadata/annotations/required-plugins.noderesource.dev', value: '["runtimehook"]'}] : [])
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
spec:
  policyName: {{ quote $name }}
  paramRef:
    selector: {matchExpressions: [{key: runtimehook.io/sets-cpuset, operator: NotIn, values: ["false"]}]}
    parameterNotFoundAction: Allow
{{- end }}
{{- if $version }}
{{- $name := printf "%s-labels" (include "runtimehook.rulesName" .) }}
---
# Each rule that the pods' policy looks at slows every pod's creation down, so this labels those that it can pass over.
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [runtimehook.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [resourcerules]}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {} }]) +
          [JSONPatch{op: 'add', path: '/metadata/labels/runtimehook.io~1sets-cpuset', value: string(has(object.spec.cpuset))}]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
spec:
  policyName: {{ quote $name }}
{{- end }}
