# The chart replaces the job label with its own. To use this file as it is, scrape with honor_labels.
groups:
  - name: triton-lora-operator
    rules:
      - alert: TritonLoraOperatorDown
        expr: absent(triton_lora_working{job="triton-lora-operator"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator is active, so new Triton pods stay unready. See the operator's log.
      - alert: TritonLoraOperatorRestarting
        expr: changes(process_start_time_seconds{job="triton-lora-operator"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The operator at {{ $labels.instance }} keeps restarting. See its previous log.
      - alert: TritonLoraNamespaceLeftOut
        expr: max by (namespace) (triton_lora_namespace_served{job="triton-lora-operator"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator has no rights in {{ $labels.namespace }}. Run helm upgrade.
      - alert: TritonLoraAdapterUnavailable
        # Leaves out an adapter on its first build, which has never been available.
        expr: |
          max by (namespace, name) (triton_lora_condition{job="triton-lora-operator", kind="LoraAdapter", type="Available"}) == 0
          and on (namespace, name) triton_lora_adapter_has_served{job="triton-lora-operator"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica serves the adapter {{ $labels.namespace }}/{{ $labels.name }} any more.
      - alert: TritonLoraStalled
        expr: max by (kind, namespace, name, reason) (triton_lora_condition{job="triton-lora-operator", type="Stalled"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} is stalled and needs attention: {{ $labels.reason }}."
      - alert: TritonLoraRolloutSlow
        expr: max by (namespace, name) (triton_lora_condition{job="triton-lora-operator", kind="LoraAdapter", type="Reconciling", reason!~"Paused|Suspended"}) == 1
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: The adapter {{ $labels.namespace }}/{{ $labels.name }} has been rolling out for three hours.
      - alert: TritonLoraPoolNotReady
        expr: max by (namespace, name) (triton_lora_condition{job="triton-lora-operator", kind="TritonPool", type="Ready"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.namespace }}/{{ $labels.name }} is not ready. Run kubectl triton-lora doctor.
      - alert: TritonLoraCleanupBlocked
        expr: max by (namespace, name) (triton_lora_pool_cleanup_blocked{job="triton-lora-operator"}) == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: The clean-up of the store of {{ $labels.namespace }}/{{ $labels.name }} is blocked. See the pool's status.
      - alert: TritonLoraPassesFailing
        expr: sum by (kind) (rate(triton_lora_passes_total{job="triton-lora-operator", result=~"failed|outage"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Reconciles of a {{ $labels.kind }} keep failing. See the operator's log.
      - alert: TritonLoraQueueSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(triton_lora_queue_wait_seconds_bucket{job="triton-lora-operator"}[5m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Objects wait over 30 s for a reconcile. Check the operator's CPU and the API server.
