# Gets its quota and memory protection from the rule "caches" in config.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: redis
  namespace: cache
  labels: {app: redis}
spec:
  containers:
    - name: redis
      image: redis:7
      resources:
        requests: {cpu: 500m, memory: 256Mi}
        limits: {cpu: "1", memory: 512Mi}
