# These objects need the Prometheus operator's CRDs. Choose their namespace with `kubectl apply -n`, or in an overlay.
resources: [pod-monitor.yaml, prometheus-rule.yaml]
# If your Prometheus selects them by a label, add it here or in an overlay:
# labels: [{pairs: {release: prometheus}}]
