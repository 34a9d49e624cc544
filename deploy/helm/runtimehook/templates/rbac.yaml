{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "runtimehook.account" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
  annotations:
    {{- include "runtimehook.merged" (list .Values.serviceAccount.annotations) | nindent 4 }}
{{- end }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # RBAC cannot name a daemon's own node. The admission policy confines these writes.
  - apiGroups: [""]
    resources: [pods/status, nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if .Values.startupTaint.enabled }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "runtimehook.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "runtimehook.fullname" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "runtimehook.account" . | quote }}
    namespace: {{ quote .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "runtimehook.rulesName" . | quote }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
rules:
  - apiGroups: [runtimehook.io]
    resources: [resourcerules]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "runtimehook.rulesName" . | quote }}
  labels:
    {{- include "runtimehook.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "runtimehook.rulesName" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "runtimehook.account" . | quote }}
    namespace: {{ quote .Release.Namespace }}
  # A daemon that is a systemd unit uses kubelet's credentials.
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
{{- end }}
