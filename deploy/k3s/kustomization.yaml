# The same as deploy/, which finds k3s by itself. It is here for those who apply this path.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
