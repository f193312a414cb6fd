apiVersion: fcloudy.com/v1alpha1
kind: NginxLB
metadata:
  name: shop
spec:
  size: 2
  loadbalancers:
    - protocol: HTTP
      port: 80
      hostname: shop.example.com
      upstreams: ["192.0.2.2:8080 weight=2", "192.0.2.3:8080", "192.0.2.4:8080 backup"]
      healthCheck: {path: /healthz}
