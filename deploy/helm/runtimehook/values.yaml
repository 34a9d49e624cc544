# The daemon's config file; docs/config.md has every key. Daemons read a change within about a minute, with no restart.
config:
  mode: observe  # report only; set it to enforce when the reports look right
  cluster:
    watchPods: true
    advertise: true  # `always` keeps the resource on Nodes in observe mode too, for a rollback
    conditions: true
  rules: []

image:
  registry: localhost  # where you pushed the image of deploy/Containerfile
  repository: runtimehook
  tag: ""  # default: the chart's appVersion. Put a tag such as 1.10 in quotes, or YAML reads it as 1.1
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon reads the node's /etc, /run and /var/lib. Name any other folder in which kubelet or containerd keeps its
# settings, such as /home/kubernetes on GKE or /var/snap/microk8s. `runtimehook doctor` names a file that it cannot see.
extraHostPaths: []

# Register your nodes with this taint, and the daemon removes it once it is ready.
startupTaint:
  enabled: false
  key: runtimehook.io/not-ready

# The CRD of ResourceRule, and the policy that refuses a mistake in one. `helm uninstall` keeps both, and your rules.
crd:
  create: true

# Where a ResourceRule requires its cpuset, new pods get the resource, the readiness gate and the wait container. It acts
# in `mode: enforce`, on a cluster that serves MutatingAdmissionPolicy: Kubernetes 1.36, or 1.34 with that feature on.
admission:
  enabled: true
  waitImage: ""  # default: the daemon's. The pod's own namespace must be able to pull it
  waitTimeoutSeconds: 0  # after this long the pod starts without the daemon, and after a reboot is Ready too; 0 is never
  requiredPlugins: false  # also adds containerd's annotation, from which no pod can be released
  runtimeClasses: []  # those of yours whose containers run on the host's kernel, besides runc, crun and nvidia

# Also adds runtimehook.io/exclusive-cpus to pods that ask for exclusive CPUs by annotation, or by a ResourceRule that
# does not require them.
mutatingPolicy:
  enabled: false
  # admissionregistration.k8s.io/v1 or admissionregistration.k8s.io/v1beta1. The default is what the cluster serves; under
  # `helm template`, it is v1 from --kube-version 1.36. There, `admission` needs this value or --api-versions.
  apiVersion: ""

# `helm uninstall` gives each node back first.
uninstall:
  enabled: true
  timeoutSeconds: 120  # how long it waits for nodes that do not answer

# With a Secret that holds the token without which a scrape gets no metric that names a pod.
podMonitor:
  enabled: false
  additionalLabels: {}  # kube-prometheus-stack selects on `release`
  interval: ""
  relabelings: []
prometheusRule:
  enabled: false
  runbookUrl: ""  # where you publish docs/outages.md, to which each alert links
  additionalLabels: {}
# A ConfigMap with a Grafana dashboard, labelled for Grafana's sidecar.
dashboard:
  enabled: false
  additionalLabels: {}

serviceAccount:
  create: true
  name: ""
  annotations: {}
# The role, and the ValidatingAdmissionPolicy that confines each daemon to its own node.
rbac:
  create: true

nameOverride: ""
fullnameOverride: ""
commonLabels: {}
podLabels: {}
podAnnotations: {}
env: []  # as in a container's spec; each flag of the daemon has a RUNTIMEHOOK_* variable, and yours replace the chart's
metricsPort: 9746  # on the node's own addresses
priorityClassName: system-node-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
affinity: {}  # the chart adds to it, to leave out Fargate and virtual-kubelet nodes
updateStrategy:
  rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # a second daemon on a node would be refused
# No CPU limit: a throttled plugin would hold up every pod on the node.
resources:
  requests: {cpu: 100m, memory: 96Mi}
  limits: {memory: 512Mi}
