# Alert rules for Prometheus. List this file under `rule_files`.

groups:
  - name: evenkeel
    rules:
      - alert: EvenkeelPoolDown
        expr: evenkeel_pool_upstreams{state="up"} == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "No upstream of the pool {{ $labels.pool }} is up on {{ $labels.instance }}."

      - alert: EvenkeelUpstreamDown
        expr: |
          evenkeel_upstream_up == 0
            unless evenkeel_upstream_draining == 1
            unless ignoring (upstream) evenkeel_pool_expected_upstreams
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.upstream }} in the pool {{ $labels.pool }} is down. `evenkeel status` says why."

      - alert: EvenkeelUpstreamFlapping
        expr: increase(evenkeel_upstream_downs_total[30m]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.upstream }} in the pool {{ $labels.pool }} keeps going down. `evenkeel status` says why."

      # This is for pools with `health.expected_up`, whose standby replicas are down on purpose.
      - alert: EvenkeelUnexpectedUpstreamCount
        expr: evenkeel_pool_upstreams{state="up"} != ignoring (state) evenkeel_pool_expected_upstreams
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The pool {{ $labels.pool }} has {{ $value }} upstreams up, which is not its `expected_up`."

      - alert: EvenkeelConfigRejected
        expr: evenkeel_config_last_reload_successful == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} rejects its config and serves an older one. A restart would fail."

      - alert: EvenkeelHttpErrors
        expr: |
          sum without (class) (rate(evenkeel_listener_requests_total{class="5xx"}[5m]))
            / sum without (class) (rate(evenkeel_listener_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the responses of {{ $labels.listener }} are 5xx."

      - alert: EvenkeelDnsErrors
        expr: |
          sum without (code) (rate(evenkeel_listener_dns_responses_total{code="SERVFAIL"}[5m]))
            / sum without (code) (rate(evenkeel_listener_dns_responses_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.listener }} are SERVFAIL."

      - alert: EvenkeelDroppingTraffic
        expr: rate(evenkeel_listener_drops_total{reason=~"no_upstream|upstreams_full|local_limit|kernel|table_full"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.listener }} is dropping traffic: {{ $labels.reason }}."

      - alert: EvenkeelCertificateExpiring
        expr: evenkeel_tls_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The certificate in {{ $labels.file }} has less than two weeks left."

      - alert: EvenkeelAcmeOrderFailing
        expr: evenkeel_acme_failed_orders > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The certificate for {{ $labels.hosts }} cannot be ordered; `evenkeel status` says why."

      - alert: EvenkeelAcmeCertificateMissing
        expr: evenkeel_acme_certificate_expiry_timestamp_seconds - time() < 86400 and evenkeel_acme_failed_orders > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.hosts }} has no certificate, or one with less than a day left, and orders fail."

      - alert: EvenkeelDescriptorsRunningOut
        expr: evenkeel_process_open_fds / evenkeel_process_max_fds > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its descriptors."

      - alert: EvenkeelLogLinesDropped
        expr: increase(evenkeel_log_lines_dropped_total[10m]) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} cannot write all of its {{ $labels.log }} log."

      - alert: EvenkeelPanicked
        expr: increase(evenkeel_process_panics_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has met a bug of its own. Its log says where."
