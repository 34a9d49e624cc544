# kubectl apply -k deploy/k3s/
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: DaemonSet, name: runtimehook}
    patch: |
      - {op: test, path: /spec/template/spec/volumes/3/name, value: containerd}
      - {op: replace, path: /spec/template/spec/volumes/3/hostPath/path, value: /run/k3s/containerd}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/3/mountPath, value: /host/run/k3s/containerd}
      - {op: test, path: /spec/template/spec/volumes/4/name, value: containerd-config}
      - {op: replace, path: /spec/template/spec/volumes/4/hostPath/path, value: /var/lib/rancher/k3s/agent/etc}
      - op: replace
        path: /spec/template/spec/containers/0/volumeMounts/4/mountPath
        value: /host/var/lib/rancher/k3s/agent/etc
