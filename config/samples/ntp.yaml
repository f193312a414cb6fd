apiVersion: fcloudy.com/v1alpha1
kind: NginxLB
metadata:
  name: ntp
spec:
  size: 2
  loadbalancers:
    - protocol: NTP
      port: 123
      serviceType: LoadBalancer
      upstreams: ["192.0.2.2", "192.0.2.3", "192.0.2.4"]
