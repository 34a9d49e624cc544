# Example Prometheus rules. Load the file with `rule_files`, or put `groups` in a PrometheusRule's spec.
# They expect the job to be called runtimehook, and `honor_labels: true`, as in the Helm chart's PodMonitor.
groups:
  - name: runtimehook
    rules:
      - alert: RuntimehookDown
        expr: up{job="runtimehook"} == 0 or runtimehook_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Settings are not being enforced on {{ $labels.instance }}. /readyz says why."
          runbook_url: "docs/outages.md#runtimehookdown"
      # RuntimehookDown misses a daemon whose scrape target has gone with it. This one needs kube-state-metrics, and an
      # `instance` label that has the node's name, as in the PodMonitor.
      - alert: RuntimehookStale
        expr: >-
          kube_node_status_condition{condition="RuntimehookReady", status="true"} == 1
          unless on (node) label_replace(up{job="runtimehook"} == 1, "node", "$1", "instance", "([^:]*).*")
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The Node {{ $labels.node }} says RuntimehookReady, but its daemon does not answer."
          runbook_url: "docs/outages.md#runtimehookstale"
      - alert: RuntimehookConfigInvalid
        expr: runtimehook_config_valid == 0 or runtimehook_rules_unusable > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config or a ResourceRule on {{ $labels.instance }} is not usable. The last good one is in force, if there is one."
          runbook_url: "docs/outages.md#runtimehookconfiginvalid"
      - alert: RuntimehookApiFailing
        expr: runtimehook_api_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests from {{ $labels.instance }} to the API server fail ({{ $labels.reason }}). Run `runtimehook doctor`."
          runbook_url: "docs/outages.md#runtimehookapifailing"
      - alert: RuntimehookCgroupDriverMismatch
        expr: runtimehook_mismatched_pods{state="outside"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Containers on {{ $labels.instance }} are outside their pods. Run `runtimehook doctor`."
          runbook_url: "docs/outages.md#runtimehookcgroupdrivermismatch"
      - alert: RuntimehookSettingUnmet
        expr: runtimehook_containers_unmet > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.setting }} does not hold on {{ $labels.instance }}. Run `runtimehook status`."
          runbook_url: "docs/outages.md#runtimehooksettingunmet"
      - alert: RuntimehookPodHeldBack
        expr: runtimehook_container_held_back == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is not running: a setting that it requires is not met."
          runbook_url: "docs/outages.md#runtimehookpodheldback"
      - alert: RuntimehookProtectionNotInEffect
        expr: runtimehook_container_memory_protected_bytes < runtimehook_container_memory_min_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An ancestor of {{ $labels.namespace }}/{{ $labels.pod }} holds too little memory.min."
          runbook_url: "docs/outages.md#runtimehookprotectionnotineffect"
      - alert: RuntimehookIsolationBroken
        expr: runtimehook_container_isolated == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The host can run on the CPUs of {{ $labels.namespace }}/{{ $labels.pod }}. `runtimehook status` says why."
          runbook_url: "docs/outages.md#runtimehookisolationbroken"
      - alert: RuntimehookContested
        expr: runtimehook_cgroups_contested > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Another writer keeps undoing values on {{ $labels.instance }}. The log names the cgroup."
          runbook_url: "docs/outages.md#runtimehookcontested"
      - alert: RuntimehookLate
        expr: increase(runtimehook_late_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "Containers on {{ $labels.instance }} started before they had their settings."
          runbook_url: "docs/outages.md#runtimehooklate"
      # The second condition leaves out a container that is nearly idle, and so has few periods.
      - alert: RuntimehookContainerThrottled
        expr: >-
          rate(runtimehook_container_cpu_throttled_periods_total[5m])
          / rate(runtimehook_container_cpu_periods_total[5m]) > 0.25
          and rate(runtimehook_container_cpu_throttled_periods_total[5m]) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.container }} of {{ $labels.namespace }}/{{ $labels.pod }} is throttled in over a quarter of its periods. Run `kubectl runtimehook why`."
          runbook_url: "docs/outages.md#runtimehookcontainerthrottled"
