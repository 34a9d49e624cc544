# Lets the daemons read ResourceRules. With systemd units, apply this file and crd.yaml by themselves.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: runtimehook-rules
rules:
  - apiGroups: [runtimehook.io]
    resources: [resourcerules]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: runtimehook-rules
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: runtimehook-rules
subjects:
  - kind: ServiceAccount
    name: runtimehook
    namespace: kube-system
  # A daemon that is a systemd unit uses kubelet's credentials.
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
