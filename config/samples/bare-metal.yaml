# DNS and NTP on the addresses of the nodes that have the label. The controller needs
# --allow-host-network and --allow-daemon-set, and the namespace the Pod Security level `privileged`.
apiVersion: fcloudy.com/v1alpha1
kind: NginxLB
metadata:
  name: infra
spec:
  hostNetwork: true
  daemonSet: true
  nodeSelector: {example.com/role: edge}
  loadbalancers:
    - protocol: DNS
      port: 53
      upstreams: ["192.0.2.2", "192.0.2.3"]
      routes:
        - {name: corp, zone: corp.example, upstreams: ["192.0.2.4"]}
    - protocol: NTP
      port: 123
      upstreams: ["192.0.2.5", "192.0.2.6", "192.0.2.7"]
