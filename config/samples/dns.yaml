apiVersion: fcloudy.com/v1alpha1
kind: NginxLB
metadata:
  name: dns
spec:
  size: 2
  loadbalancers:
    - protocol: DNS
      port: 53
      nodeport: 30053
      upstreams: ["192.0.2.2", "192.0.2.3"]
