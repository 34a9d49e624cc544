version: 1
mode: enforce
reservedCPUs: 0-1
minSharedCPUs: 2
memoryMinBudget: 50%
repairCgroupParent: true
koordinator: true
pools:
  batch: {size: 25%}
allowAnnotations:
  - {namespaces: ["*"], beyondRequest: false}
  - {namespaces: [db], beyondRequest: true, settings: [cpuset, memory-min]}
rules:
  - name: caches
    match: {namespaces: [cache], labels: {app: redis}, containers: ["redis*"], qosClasses: [Guaranteed]}
    cpuset: 2-3
    cpusetMems: local
    cpuQuota: 1500m
    cpuPeriod: 20ms
    cpuBurst: 50%
    memoryMin: 128Mi
    memoryLow: 50%
    memoryHigh: 90%
    require: [cpuset]
  - name: agents
    match: {namespaces: [kube-system]}
    ignore: true
  - {name: databases, match: {namespaces: [db]}, cpuset: exclusive, priority: 100}
  - {name: batch, match: {namespaces: ["batch-*"]}, cpuset: "pool:batch"}
