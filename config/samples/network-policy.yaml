# A NetworkPolicy for the balancer of dns.yaml. Apply it in that resource's namespace, after putting in your own
# ports, upstreams and namespaces. Most network plugins do not apply a policy to pods on the host's network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dns-balancer
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: evenkeel, nginxlb: dns}
  policyTypes: [Ingress, Egress]
  ingress:
    # Any client may reach the ports of the entries. List each `port`, not its node port.
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    # The controller and Prometheus may reach the admin port, whose number depends on the entries.
    # If the controller cannot reach it, the resource reports PodsUnreachable.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: evenkeel-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: evenkeel-controller}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports:
        - {protocol: TCP, port: admin}
  egress:
    # The balancer may reach its upstreams, for traffic and for health checks.
    - to:
        - ipBlock: {cidr: 192.0.2.2/32}
        - ipBlock: {cidr: 192.0.2.3/32}
        # For an entry that names a Service, select that Service's pods, and list their target port below.
        # - podSelector:
        #     matchLabels: {app.kubernetes.io/name: resolver}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    # The balancer may reach the cluster's DNS, to resolve the names of upstreams.
    # On OpenShift, select the namespace openshift-dns with no podSelector, and use port 5353.
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
