# Scrapes the balancers in all namespaces. The target label `nginxlb` has the resource's name.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: evenkeel-balancers
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: evenkeel}
    matchExpressions: [{key: nginxlb, operator: Exists}]
  podTargetLabels: [nginxlb]
  podMetricsEndpoints: [{port: admin}]
