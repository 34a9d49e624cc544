# Whole cores and protected memory from the rule "databases" in config.yaml.
# The database takes over the init container's CPUs. The exporter's request is fractional, so it stays shared.
apiVersion: v1
kind: Pod
metadata:
  name: postgres
  namespace: db
  labels: {app: postgres}
spec:
  initContainers:
    - name: migrate
      image: postgres:17
      command: [pg_controldata, --version]
      resources:
        limits: {cpu: "2", memory: 128Mi}
  containers:
    - name: postgres
      image: postgres:17
      resources:
        limits: {cpu: "2", memory: 512Mi}
    - name: exporter
      image: prometheuscommunity/postgres-exporter:v0.16.0
      resources:
        limits: {cpu: 200m, memory: 64Mi}
