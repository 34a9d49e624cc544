# Goes in /etc/runtimehook/config.yaml. Every key is optional: see docs/settings.md.
rules:
  - name: caches
    match:
      namespaces: [cache]
      labels: {app: redis}
    cpuset: 2-3
    cpuQuota: 1500m
    memoryMin: 220Mi
    require: [cpuset]
