# Ports 80 and 443 on one address, in front of the pods of two Services.
apiVersion: fcloudy.com/v1alpha1
kind: NginxLB
metadata:
  name: web
spec:
  size: 2
  service: {type: LoadBalancer, externalTrafficPolicy: Local}
  loadbalancers:
    - protocol: HTTP
      port: 80
      config: |
        [listener]
        redirect = { to = "https://$host$target", status = 308 }
    - protocol: HTTP
      port: 443
      tls: {secretName: shop-tls}
      forwardingHeaders: set
      upstreamService: {name: shop, port: 80}
      routes:
        - {name: api, path: /api, upstreamService: {name: shop-api, port: http}}
