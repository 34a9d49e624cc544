# hack/gen-reference writes this file.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: resourcerules.runtimehook.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - runtimehook.io
      apiVersions:
      - '*'
      operations:
      - CREATE
      - UPDATE
      resources:
      - resourcerules
  matchConditions:
  - name: not-being-deleted
    expression: '!has(object.metadata.deletionTimestamp)'
  variables:
  - name: spec
    expression: dyn(object).spec
  - name: match
    expression: 'dyn(variables.spec.?match.orValue(null) == null ? {} : variables.spec.match)'
  - name: lists
    expression: '(variables.match.?labels.orValue({}).transformList(key, one, one) + variables.match.?nodeLabels.orValue({}).transformList(key,
      one, one) + variables.match.transformList(key, one, !(key in ["labels", "nodeLabels"]), one)).map(one, (type(one) ==
      list ? one : [one]))'
  validations:
  - expression: size(variables.match) > 0
    message: 'a ResourceRule must match on something; for the whole fleet, write namespaces: ["*"]'
  - expression: size(dyn(object).filter(key, !(key in ["apiVersion", "kind", "metadata", "spec"])).map(key, '' + key)) ==
      0
    messageExpression: string(dyn(object).filter(key, !(key in ["apiVersion", "kind", "metadata", "spec"])).map(key, '' +
      key)[0]) + " is an unknown key; expected one of apiVersion, kind, metadata, spec"
  - expression: size(variables.spec.filter(key, !(key in ["match", "cpuset", "cpusetMems", "cpuQuota", "cpuPeriod", "cpuBurst",
      "memoryMin", "memoryLow", "memoryHigh", "memoryOomGroup", "cpuIsolation", "wholeCores", "startupCpuQuota", "startupDuration",
      "nearDevices", "elasticCpuQuota", "require", "priority", "ignore"])).map(key, 'spec.' + key)) == 0
    messageExpression: string(variables.spec.filter(key, !(key in ["match", "cpuset", "cpusetMems", "cpuQuota", "cpuPeriod",
      "cpuBurst", "memoryMin", "memoryLow", "memoryHigh", "memoryOomGroup", "cpuIsolation", "wholeCores", "startupCpuQuota",
      "startupDuration", "nearDevices", "elasticCpuQuota", "require", "priority", "ignore"])).map(key, 'spec.' + key)[0])
      + " is an unknown key; expected one of match, cpuset, cpusetMems, cpuQuota, cpuPeriod, cpuBurst, memoryMin, memoryLow,
      memoryHigh, memoryOomGroup, cpuIsolation, wholeCores, startupCpuQuota, startupDuration, nearDevices, elasticCpuQuota,
      require, priority, ignore"
  - expression: size(variables.spec.filter(key, variables.spec[key] in [dyn(null), dyn({})]).map(key, 'spec.' + key)) == 0
    messageExpression: string(variables.spec.filter(key, variables.spec[key] in [dyn(null), dyn({})]).map(key, 'spec.' + key)[0])
      + " has no value; give it one, or remove the key"
  - expression: size(variables.match.filter(key, !(key in ["namespaces", "labels", "containers", "qosClasses", "priorityClasses",
      "nodeLabels"])).map(key, 'spec.match.' + key)) == 0
    messageExpression: string(variables.match.filter(key, !(key in ["namespaces", "labels", "containers", "qosClasses", "priorityClasses",
      "nodeLabels"])).map(key, 'spec.match.' + key)[0]) + " is an unknown key; expected one of namespaces, labels, containers,
      qosClasses, priorityClasses, nodeLabels"
  - expression: size(variables.match.filter(key, variables.match[key] in [dyn(null), dyn({})]).map(key, 'spec.match.' + key))
      == 0
    messageExpression: string(variables.match.filter(key, variables.match[key] in [dyn(null), dyn({})]).map(key, 'spec.match.'
      + key)[0]) + " has no value; give it one, or remove the key"
  - expression: variables.lists.all(some, size(some) > 0 && some.all(one, type(one) == string))
    message: each value in spec.match must be text, or a list of texts that is not empty; put a number or a word such as `on`
      in quotes
  - expression: size(variables.lists.map(some, some.filter(one, type(one) == string && !(one.matches("^([-A-Za-z0-9_.*?]|\\[!?([A-Za-z0-9](-[A-Za-z0-9])?)+\\])*$")
      && one.findAll(r'\[[^]]*\]').all(part, part.findAll('.-.').all(range, range.charAt(0) <= range.charAt(2)))))).filter(some,
      size(some) > 0).map(some, some[0])) == 0
    messageExpression: string(variables.lists.map(some, some.filter(one, type(one) == string && !(one.matches("^([-A-Za-z0-9_.*?]|\\[!?([A-Za-z0-9](-[A-Za-z0-9])?)+\\])*$")
      && one.findAll(r'\[[^]]*\]').all(part, part.findAll('.-.').all(range, range.charAt(0) <= range.charAt(2)))))).filter(some,
      size(some) > 0).map(some, some[0])[0]) + " is no glob for a name; write several as a list, and a range as [a-z]"
  - expression: 'size((type(variables.match.?qosClasses.orValue([])) == list ? variables.match.?qosClasses.orValue([]) : [variables.match.?qosClasses.orValue([])]).filter(one,
      !(string(one).lowerAscii() in ["guaranteed", "burstable", "besteffort"]))) == 0'
    messageExpression: 'string((type(variables.match.?qosClasses.orValue([])) == list ? variables.match.?qosClasses.orValue([])
      : [variables.match.?qosClasses.orValue([])]).filter(one, !(string(one).lowerAscii() in ["guaranteed", "burstable", "besteffort"]))[0])
      + " is no QoS class; expected one of Guaranteed, Burstable, BestEffort"'
  - expression: 'size((type(variables.spec.?require.orValue([])) == list ? variables.spec.?require.orValue([]) : [variables.spec.?require.orValue([])]).filter(one,
      !string(one).matches("^\\s*((cpuset|cpusetMems|cpuset-mems|cpuQuota|cpu-quota|cpuPeriod|cpu-period|cpuBurst|cpu-burst|memoryMin|memory-min|memoryLow|memory-low|memoryHigh|memory-high|memoryOomGroup|memory-oom-group|cpuIsolation|cpu-isolation|wholeCores|whole-cores|startupCpuQuota|startup-cpu-quota|startupDuration|startup-duration|nearDevices|near-devices|elasticCpuQuota|elastic-cpu-quota)\\s*(,\\s*|$))+$")))
      == 0'
    messageExpression: 'string((type(variables.spec.?require.orValue([])) == list ? variables.spec.?require.orValue([]) :
      [variables.spec.?require.orValue([])]).filter(one, !string(one).matches("^\\s*((cpuset|cpusetMems|cpuset-mems|cpuQuota|cpu-quota|cpuPeriod|cpu-period|cpuBurst|cpu-burst|memoryMin|memory-min|memoryLow|memory-low|memoryHigh|memory-high|memoryOomGroup|memory-oom-group|cpuIsolation|cpu-isolation|wholeCores|whole-cores|startupCpuQuota|startup-cpu-quota|startupDuration|startup-duration|nearDevices|near-devices|elasticCpuQuota|elastic-cpu-quota)\\s*(,\\s*|$))+$"))[0])
      + " in spec.require is not a setting"'
  - expression: size(variables.match.?labels.orValue({}).filter(key, key.startsWith('io.kubernetes.pod.'))) == 0
    messageExpression: 'string(variables.match.?labels.orValue({}).filter(key, key.startsWith(''io.kubernetes.pod.''))[0])
      + ": kubelet adds this label for the runtime only, so admission cannot see it"'
  - expression: '!(object.metadata.?labels[?''runtimehook.io/sets-cpuset''].orValue('''') == ''false'' && has(variables.spec.cpuset))'
    message: remove the label runtimehook.io/sets-cpuset, because the rule now has a cpuset
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: resourcerules.runtimehook.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
spec:
  policyName: resourcerules.runtimehook.io
  validationActions:
  - Deny
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourcerules.runtimehook.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
spec:
  group: runtimehook.io
  scope: Cluster
  names:
    kind: ResourceRule
    plural: resourcerules
    singular: resourcerule
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Namespaces
      type: string
      jsonPath: .spec.match.namespaces
      priority: 0
    - name: Labels
      type: string
      jsonPath: .spec.match.labels
      priority: 0
    - name: Cpuset
      type: string
      jsonPath: .spec.cpuset
      priority: 0
    - name: Elastic-Quota
      type: string
      jsonPath: .spec.elasticCpuQuota
      priority: 0
    - name: Require
      type: string
      jsonPath: .spec.require
      priority: 0
    - name: Containers
      type: string
      jsonPath: .spec.match.containers
      priority: 1
    - name: Node-Labels
      type: string
      jsonPath: .spec.match.nodeLabels
      priority: 1
    - name: Quota
      type: string
      jsonPath: .spec.cpuQuota
      priority: 1
    - name: Burst
      type: string
      jsonPath: .spec.cpuBurst
      priority: 1
    - name: Memory-Min
      type: string
      jsonPath: .spec.memoryMin
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Gives CPU and memory settings to the containers that it matches.
        type: object
        x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        properties:
          spec:
            description: 'One rule, with the keys of a rule in runtimehook''s config. For each key, the first matching rule
              that has it wins: the config''s rules come first, and then these objects in the order of their names.'
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              match:
                description: The containers that the rule is for. Every key given must match.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                type: object
                properties:
                  namespaces:
                    description: Globs for the pod's namespace.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  labels:
                    description: Labels of the pod, each with one or more globs for its value.
                    nullable: true
                    type: object
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                  containers:
                    description: Globs for the container's name.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  qosClasses:
                    description: 'The pod''s QoS class: `Guaranteed`, `Burstable` or `BestEffort`.'
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  priorityClasses:
                    description: Globs for the pod's priorityClassName. Turns `cluster.watchPods` on.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  nodeLabels:
                    description: Labels of the Node object, each with one or more globs for its value. The rule holds only
                      on such nodes, as for a canary.
                    nullable: true
                    type: object
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
              cpuset:
                description: 'The CPUs that the container runs on: `exclusive` for as many of its own as it requests, `shared`
                  for the shared pool, `pool:NAME`, or a list such as `2-5,8`.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: (?i)^\s*(shared|exclusive|pool:.+|[^a-z]+)\s*$
              cpusetMems:
                description: 'The NUMA nodes that the container takes memory from: `local` for those of its CPUs, or a list.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: (?i)^\s*(local|[^a-z]+)\s*$
              cpuQuota:
                description: 'The container''s CFS quota, in place of its CPU limit: CPUs such as `1500m`, or `none` for no
                  throttling.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: (?i)^\s*(none|\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[numkMGTPE])?))\s*$
              cpuPeriod:
                description: The CFS period over which the container's quota is counted, from `1ms` to `1s`. A shorter one
                  makes each throttling pause shorter. The quota is scaled to match, and must stay at least 1 ms.
                nullable: true
                type: string
                pattern: (?i)^\s*(\+?[0-9.]+\s*(us|µs|ms|s))\s*$
              cpuBurst:
                description: How much unused quota the container may save for later periods, from `0%` to `100%` of the quota.
                  Needs Linux 5.14.
                nullable: true
                type: string
                pattern: (?i)^\s*(\+?[0-9.]+\s*%)\s*$
              memoryMin:
                description: 'Memory that the kernel never reclaims from the container: a quantity such as `512Mi`, or a percentage
                  of its request.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: ^\s*(\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[nukMGTPE])?)|\+?[0-9.]+\s*%)\s*$
              memoryLow:
                description: 'Memory that the kernel reclaims from the container only as a last resort: a quantity, or a percentage
                  of its request.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: ^\s*(\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[nukMGTPE])?)|\+?[0-9.]+\s*%)\s*$
              memoryHigh:
                description: 'The memory use above which the kernel slows the container down: a quantity, or a percentage
                  of its limit.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: ^\s*(\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[nukMGTPE])?)|\+?[0-9.]+\s*%)\s*$
              memoryOomGroup:
                description: Whether an OOM kill ends all the container's processes (`true`, kubelet's choice from 1.28) or
                  only one (`false`).
                nullable: true
                type: boolean
              cpuIsolation:
                description: 'What is kept off the container''s exclusive CPUs: other containers (`pods`, the default), or
                  host processes and interrupts too (`host`). `unbalanced` is `host` with no load balancing.'
                nullable: true
                type: string
                enum:
                - pods
                - host
                - unbalanced
                - null
              wholeCores:
                description: '`true` rounds the container''s exclusive CPUs up to whole cores, so that it shares no core with
                  another.'
                nullable: true
                type: boolean
              startupCpuQuota:
                description: 'The container''s CFS quota from each start until `startupDuration` has passed: CPUs, or `none`.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: (?i)^\s*(none|\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[numkMGTPE])?))\s*$
              startupDuration:
                description: The longest that the start-up quota lasts, from `1s` to `30m`. The default is `60s`.
                nullable: true
                type: string
                pattern: (?i)^\s*([0-9.]+ ?m|([0-9.]+ ?m ?)?[0-9.]+ ?s)\s*$
              nearDevices:
                description: '`true` reports the setting as refused unless the container''s exclusive CPUs are on the NUMA
                  nodes of its devices. Those are preferred in any case.'
                nullable: true
                type: boolean
              elasticCpuQuota:
                description: 'The container''s CFS quota while the shared CPUs have room: a percentage of its CPU limit such
                  as `300%`, or CPUs such as `2`. When they have none, it has its limit.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: (?i)^\s*(\+?[0-9.]+\s*%|\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[numkMGTPE])?))\s*$
              require:
                description: The settings without which the container does not start, such as `[cpuset]`.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
                pattern: ^\s*((cpuset|cpusetMems|cpuset-mems|cpuQuota|cpu-quota|cpuPeriod|cpu-period|cpuBurst|cpu-burst|memoryMin|memory-min|memoryLow|memory-low|memoryHigh|memory-high|memoryOomGroup|memory-oom-group|cpuIsolation|cpu-isolation|wholeCores|whole-cores|startupCpuQuota|startup-cpu-quota|startupDuration|startup-duration|nearDevices|near-devices|elasticCpuQuota|elastic-cpu-quota)\s*(,\s*|$))+$
              priority:
                description: When too few CPUs are free, a container takes exclusive CPUs from those of a lower priority.
                nullable: true
                type: integer
              ignore:
                description: Leaves the container as kubelet made it, whatever it asks for.
                nullable: true
                type: boolean
