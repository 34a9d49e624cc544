{{- /* Helm never updates a CRD in a chart's crds/ folder, and does not install it in an upgrade. */}}
{{- if dig "create" true (.Values.crd | default dict) }}
{{ .Files.Get "crd.yaml" }}
{{- end }}
