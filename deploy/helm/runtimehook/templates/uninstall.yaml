{{- /*
Has each node give back before Helm deletes the DaemonSet. `lookup` finds nothing under `helm template`, which leaves
the hook out there: a tool that applies rendered manifests would run this Job at once, and so uninstall.
*/}}
{{- $values := .Values.uninstall | default dict }}
{{- if and (dig "enabled" true $values) (lookup "v1" "Namespace" "" "default") }}
{{- $daemonSet := include "runtimehook.fullname" . }}
{{- $name := include "runtimehook.uninstallName" . }}
{{- $bindings := list $daemonSet (include "runtimehook.rulesName" .) }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $name "labels" (include "runtimehook.labels" . | fromYaml) "annotations" $hook }}
{{- $namespaced := merge (dict "namespace" .Release.Namespace) $metadata }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $namespaced }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $namespaced }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ quote $daemonSet }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ toJson $metadata }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [list]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicybindings]
    resourceNames: {{ toJson $bindings }}
    verbs: [delete]
  - {apiGroups: [""], resources: [pods/status, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- range $kind, $binding := dict "Role" $namespaced "ClusterRole" $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $binding }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }} }
subjects: [{kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote $.Release.Namespace }} }]
{{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
{{- /* The weight puts the Job after its account and roles. From 3.18 Helm prints its log, which names the nodes. */}}
{{- $last := dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-succeeded,hook-failed" }}
metadata: {{ merge (dict "annotations" $last) $namespaced | toJson }}
spec:
  backoffLimit: 2
  template:
    metadata:
      # With all of the selector's labels, the DaemonSet would take this pod for one of its own.
      labels: {{ omit (include "runtimehook.labelsWith" (list . .Values.podLabels) | fromYaml) "app.kubernetes.io/name" | toJson }}
      annotations:
        tolerate-missing-plugins.noderesource.dev: "true"
    spec:
      serviceAccountName: {{ quote $name }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      restartPolicy: Never
      hostNetwork: true  # as the daemon, so that it reaches the API server in the same way and gets no sidecar
      {{- range $key := list "nodeSelector" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      affinity: {{ include "runtimehook.affinity" . }}
      # Only named taints: a pod that tolerates every taint could be sent to an unreachable node.
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- range .Values.tolerations }}
        {{- if .key }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      containers:
        - name: uninstall
          image: {{ include "runtimehook.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - uninstall
            - {{ printf "--daemonset=%s/%s" .Release.Namespace $daemonSet | quote }}
            - --timeout={{ dig "timeoutSeconds" 120 $values | int }}
          env:
            {{- /* This is no flag, because the image may be of a release that does not know it. */}}
            {{- $paths := list }}
            {{- with $version := include "runtimehook.admissionVersion" . }}
            {{- range $bindings }}
            {{- $paths = append $paths (printf "/apis/%s/mutatingadmissionpolicybindings/%s" $version .) }}
            {{- end }}
            {{- end }}
            {{- $own := dict "name" "RUNTIMEHOOK_ADMISSION_BINDING" "value" (join " " $paths) }}
            {{- include "runtimehook.env" (list (prepend (.Values.env | default list) $own) list) | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
