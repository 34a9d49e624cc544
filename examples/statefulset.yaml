# Stands for a database. It prints the CPUs and the quota that it has at its first instruction.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox
          command: [sh, -c, "grep Cpus_allowed_list /proc/self/status; cat /sys/fs/cgroup/cpu.max; exec sleep 86400"]
          resources:
            limits: {cpu: "2", memory: 128Mi}
