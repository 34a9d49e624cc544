# Something for `kubectl runtimehook advise` to find, on a cgroup v2 node. Each second it uses 24 ms of CPU time at once.
# That is far below its limit on average, but the limit allows only 20 ms in each period of 100 ms.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bursty
spec:
  selector:
    matchLabels: {app: bursty}
  template:
    metadata:
      labels: {app: bursty}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox
          command:
            - sh
            - -c
            - |
              # It waits on a pipe, because starting `sleep` would cost CPU time too.
              mkfifo /tmp/never; exec 3<>/tmp/never; cd /sys/fs/cgroup
              while :; do
                read -t 1 nothing <&3
                read key used <cpu.stat; end=$((used + 24000))
                while [ $used -lt $end ]; do read key used <cpu.stat; done
              done
          resources:
            limits: {cpu: 200m, memory: 64Mi}
