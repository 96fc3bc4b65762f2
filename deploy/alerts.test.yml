rule_files: [alerts.yml]
tests:
  - name: every alert fires for a pool in trouble, and none for a sound one
    interval: 1m
    input_series:
      - { series: 'quotapool_pool_headroom_ratio{team="t",model="bad"}', values: 0.05x30 }
      - { series: 'quotapool_pool_headroom_ratio{team="t",model="good"}', values: 0.5x30 }
      - { series: 'quotapool_pool_waiters{team="t",model="bad",priority="high"}', values: 3x30 }
      - { series: 'quotapool_pool_waiters{team="t",model="good",priority="low"}', values: 3x30 }
      - { series: 'quotapool_pool_provider_refusals_total{team="t",model="bad"}', values: 0+10x30 }
      - { series: 'quotapool_pool_grants_total{team="t",model="bad"}', values: 0+100x30 }
      - { series: 'quotapool_pool_provider_refusals_total{team="t",model="good"}', values: 0+1x30 }
      - { series: 'quotapool_pool_grants_total{team="t",model="good"}', values: 0+100x30 }
      - { series: 'quotapool_pool_outside_tokens{team="t",model="bad"}', values: 25x30 }
      - { series: 'quotapool_pool_token_limit{team="t",model="bad"}', values: 100x30 }
      - { series: 'quotapool_pool_outside_tokens{team="t",model="good"}', values: 25x30 }
      - { series: 'quotapool_pool_token_limit{team="t",model="good"}', values: 0x30 }
      - { series: 'quotapool_store_up{team="t",instance="cut-off"}', values: 0x30 }
      - { series: 'quotapool_store_up{team="t",instance="sound"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (alertname, model, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="QuotapoolHeadroomLow",model="bad"}', value: 1 }
          - { labels: '{alertname="QuotapoolHighPriorityWaits",model="bad"}', value: 1 }
          - { labels: '{alertname="QuotapoolProvider429s",model="bad"}', value: 1 }
          - { labels: '{alertname="QuotapoolOutsideTraffic",model="bad"}', value: 1 }
          - { labels: '{alertname="QuotapoolStoreOutage",instance="cut-off"}', value: 1 }
