# Keeps its CPU limit in the manifest, and is never throttled: the rule "proxies" in config.yaml lifts the quota.
apiVersion: v1
kind: Pod
metadata:
  name: envoy
  namespace: ingress
  labels: {app: envoy}
spec:
  containers:
    - name: envoy
      image: envoyproxy/envoy:v1.32.3
      resources:
        limits: {cpu: 500m, memory: 128Mi}
