# Cases for `promtool test rules`. The pool `db` has one primary, and `split` has two.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'evenkeel_upstream_downs_total{pool="web", upstream="flapping"}', values: 0x10 1x4 2x4 3x9 }
      - { series: 'evenkeel_upstream_downs_total{pool="web", upstream="restarted"}', values: 0x10 1x4 2x14 }
      - { series: 'evenkeel_upstream_up{pool="web", upstream="dead"}', values: 0x30 }
      - { series: 'evenkeel_upstream_up{pool="db", upstream="standby"}', values: 0x30 }
      - { series: 'evenkeel_pool_upstreams{pool="db", state="up"}', values: 1x30 }
      - { series: 'evenkeel_pool_expected_upstreams{pool="db"}', values: 1x30 }
      - { series: 'evenkeel_pool_upstreams{pool="split", state="up"}', values: 2x30 }
      - { series: 'evenkeel_pool_expected_upstreams{pool="split"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (alertname, pool, upstream) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="EvenkeelUpstreamFlapping", pool="web", upstream="flapping"}', value: 1 }
          - { labels: '{alertname="EvenkeelUpstreamDown", pool="web", upstream="dead"}', value: 1 }
          - { labels: '{alertname="EvenkeelUnexpectedUpstreamCount", pool="split"}', value: 1 }
