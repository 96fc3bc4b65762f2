groups:
  - name: quotapool
    rules:
      - alert: QuotapoolHeadroomLow
        expr: avg by (team, model) (avg_over_time(quotapool_pool_headroom_ratio[5m])) < 0.15
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} of team {{ $labels.team }} is nearly full, so calls queue."
      - alert: QuotapoolHighPriorityWaits
        expr: sum by (team, model) (quotapool_pool_waiters{priority="high"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "High-priority calls to {{ $labels.model }} are waiting. Raise protected_share."
      - alert: QuotapoolProvider429s
        expr: >
          sum by (team, model) (rate(quotapool_pool_provider_refusals_total[5m]))
          / sum by (team, model) (rate(quotapool_pool_grants_total[5m])) > 0.02
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The provider refuses over 2% of the calls to {{ $labels.model }}."
      - alert: QuotapoolOutsideTraffic
        expr: >
          sum by (team, model) (quotapool_pool_outside_tokens)
          / sum by (team, model) (quotapool_pool_token_limit > 0) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A key that bypasses quotapool takes over 10% of {{ $labels.model }}."
      - alert: QuotapoolStoreOutage
        expr: min by (instance) (quotapool_store_up) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is serving without Redis."
