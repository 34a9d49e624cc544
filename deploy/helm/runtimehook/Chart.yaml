apiVersion: v2
name: runtimehook
description: Exclusive CPUs, CFS quota and memory protection for containers, as a containerd NRI plugin
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
