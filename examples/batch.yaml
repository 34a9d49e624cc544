# Asks for nothing. The rule "batch" in config.yaml confines its namespace to a quarter of the node's CPUs.
apiVersion: v1
kind: Pod
metadata:
  name: report
  namespace: batch-nightly
spec:
  restartPolicy: OnFailure
  containers:
    - name: report
      image: busybox:1.37
      command: [sh, -c, "head -c 1G /dev/zero | sha256sum"]
