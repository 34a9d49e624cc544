# Needs no rule: a pod may annotate itself with anything that stays within its own request.
apiVersion: v1
kind: Pod
metadata:
  name: web
  annotations:
    runtimehook.io/cpu-burst: 50%
    runtimehook.io/memory-min: 75%
spec:
  containers:
    - name: nginx
      image: nginx:1.27
      resources:
        limits: {cpu: 500m, memory: 128Mi}
