apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources: [crd.yaml, rbac.yaml, rules-rbac.yaml, policy.yaml, daemonset.yaml]
# The name ends in a hash of the file, so a change to it rolls the DaemonSet node by node.
configMapGenerator:
  - name: runtimehook
    files: [config.yaml]
images:
  - name: runtimehook
    newName: localhost/runtimehook  # where you pushed the image of deploy/Containerfile
    newTag: 0.2.0
