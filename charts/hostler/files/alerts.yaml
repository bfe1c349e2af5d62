# SPDX-License-Identifier: Apache-2.0
# A Prometheus rule file as it stands; the chart also wraps it in a PrometheusRule.
# Pods of vLLM itself export the vllm: names too, but have no hostler_dev_deployment label.
groups:
  - name: hostler
    rules:
      - alert: HostlerDeploymentDown
        expr: |
          max by (namespace, hostler_dev_deployment) (hostler_deployment_replicas{state="ready"}) == 0
          and max by (namespace, hostler_dev_deployment) (hostler_deployment_replicas{state="desired"}) > 0
          and on (namespace, hostler_dev_deployment) hostler_deployment_revision_info{role="current"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} has served before, and now has no ready replica."
          runbook_url: docs/troubleshooting.md#hostlerdeploymentdown

      - alert: HostlerReplicasMissing
        expr: |
          (max by (namespace, hostler_dev_deployment) (hostler_deployment_replicas{state="ready"}) > 0)
          < max by (namespace, hostler_dev_deployment) (hostler_deployment_replicas{state="desired"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} has fewer ready replicas than it asks for ({{ $value }})."
          runbook_url: docs/troubleshooting.md#hostlerreplicasmissing

      - alert: HostlerDeploymentDegraded
        expr: |
          max by (namespace, hostler_dev_deployment, reason) (hostler_deployment_condition{type="Degraded"}) == 1
          unless on (namespace, hostler_dev_deployment, reason) hostler_deployment_revision_info{role="failed"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} is degraded, with the reason {{ $labels.reason }}."
          runbook_url: docs/troubleshooting.md#hostlerdeploymentdegraded

      - alert: HostlerRevisionRejected
        expr: |
          max by (namespace, hostler_dev_deployment, revision) (hostler_deployment_revision_info{role="failed"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} gave up its revision {{ $labels.revision }}."
          runbook_url: docs/troubleshooting.md#hostlerrevisionrejected

      - alert: HostlerRolloutStuck
        expr: |
          max by (namespace, hostler_dev_deployment) (hostler_deployment_condition{type="Progressing"}) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} has been rolling out for over two hours."
          runbook_url: docs/troubleshooting.md#hostlerrolloutstuck

      - alert: HostlerEngineRestarting
        expr: |
          sum by (namespace, hostler_dev_deployment, cause) (increase(hostler_engine_restarts_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} was restarted, with the cause {{ $labels.cause }}."
          runbook_url: docs/troubleshooting.md#hostlerenginerestarting

      - alert: HostlerDeviceOutOfMemory
        expr: |
          sum by (namespace, hostler_dev_deployment) (increase(hostler_ooms_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A step of {{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} ran out of device memory."
          runbook_url: docs/troubleshooting.md#hostlerdeviceoutofmemory

      - alert: HostlerPreemptionStorm
        expr: |
          sum by (namespace, hostler_dev_deployment) (rate(vllm:num_preemptions_total{hostler_dev_deployment!=""}[5m]))
          > 0.2 * sum by (namespace, hostler_dev_deployment) (rate(vllm:request_success_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} preempts more than one sequence for every five that end."
          runbook_url: docs/troubleshooting.md#hostlerpreemptionstorm

      - alert: HostlerRequestsFailing
        expr: |
          sum by (namespace, hostler_dev_deployment) (rate(hostler_http_responses_total{status=~"5.."}[5m]))
          > 0.05 * sum by (namespace, hostler_dev_deployment) (rate(hostler_http_responses_total[5m]))
          or
          sum by (namespace, hostler_dev_deployment) (rate(vllm:request_success_total{hostler_dev_deployment!="", finished_reason="error"}[5m]))
          > 0.05 * sum by (namespace, hostler_dev_deployment) (rate(vllm:request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} fail."
          runbook_url: docs/troubleshooting.md#hostlerrequestsfailing

      - alert: HostlerQueueFull
        expr: |
          sum by (namespace, hostler_dev_deployment) (rate(hostler_http_responses_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} turns requests away with 429."
          runbook_url: docs/troubleshooting.md#hostlerqueuefull

      - alert: HostlerSlowFirstToken
        expr: |
          histogram_quantile(0.5, sum by (namespace, hostler_dev_deployment, le) (
            rate(vllm:time_to_first_token_seconds_bucket{hostler_dev_deployment!=""}[5m])
          )) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Half of the requests to {{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} wait over 30 s for their first token."
          runbook_url: docs/troubleshooting.md#hostlerslowfirsttoken

      - alert: HostlerCacheTierOff
        expr: |
          min by (namespace, hostler_dev_deployment, pod, tier) (hostler_cache_tier_enabled) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.namespace }}/{{ $labels.pod }} is off."
          runbook_url: docs/troubleshooting.md#hostlercachetieroff

      - alert: HostlerCacheEntriesDamaged
        expr: |
          sum by (namespace, hostler_dev_deployment, pod) (increase(hostler_cache_tier_rejected_total[1h])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps finding damaged cache entries."
          runbook_url: docs/troubleshooting.md#hostlercacheentriesdamaged

      - alert: HostlerCompilingAfterWarmUp
        expr: |
          sum by (namespace, hostler_dev_deployment) (increase(hostler_compilations_after_warmup_total[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.hostler_dev_deployment }} compiled a kernel while it served."
          runbook_url: docs/troubleshooting.md#hostlercompilingafterwarmup

      - alert: HostlerOperatorDown
        expr: |
          absent(hostler_operator_info)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus sees no Hostler operator. Models still serve, but nothing rolls out or is mended."
          runbook_url: docs/troubleshooting.md#hostleroperatordown
