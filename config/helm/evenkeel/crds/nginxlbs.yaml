apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nginxlbs.fcloudy.com
spec:
  group: fcloudy.com
  names:
    kind: NginxLB
    listKind: NginxLBList
    plural: nginxlbs
    singular: nginxlb
  preserveUnknownFields: false
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      priority: 0
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 0
      type: string
    - jsonPath: .status.address
      name: Address
      priority: 0
      type: string
    - jsonPath: .spec.size
      name: Size
      priority: 0
      type: integer
    - jsonPath: .status.readyReplicas
      name: Pods
      priority: 0
      type: integer
    - jsonPath: .status.upstreams
      name: Upstreams
      priority: 0
      type: integer
    - jsonPath: .status.healthyUpstreams
      name: Healthy
      priority: 0
      type: integer
    - jsonPath: .status.uncheckedUpstreams
      name: Unchecked
      priority: 0
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      priority: 0
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A load balancer for TCP, UDP, HTTP, DNS and NTP, run by evenkeel.
        properties:
          spec:
            description: The ports to load-balance, and the settings of the pods that serve them.
            properties:
              adminPort:
                description: >-
                  The port for the pods' probes, status and metrics. The default is 9900, or with
                  hostNetwork a port from 20000 to 29999 that follows from the resource's
                  namespace and name.
                maximum: 65535
                minimum: 1
                type: integer
              affinity:
                description: The pods' affinity, as in a pod's spec.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              commonLabels:
                additionalProperties:
                  type: string
                description: Labels for every object of this resource, and for its pods.
                type: object
              daemonSet:
                description: >-
                  Whether one pod runs on each node that matches, regardless of size. The
                  controller must run with --allow-daemon-set.
                type: boolean
              fastPath:
                description: >-
                  Forwards UDP, DNS and NTP in the kernel. This needs hostNetwork, and the
                  controller must run with --allow-fast-path.
                properties:
                  interfaces:
                    description: >-
                      The node's network interfaces that face the clients and the upstreams, such as
                      eth0.
                    items:
                      type: string
                    maxItems: 16
                    minItems: 1
                    type: array
                required:
                - interfaces
                type: object
              hostNetwork:
                description: >-
                  Whether the pods listen on their nodes' own addresses. The controller must run
                  with --allow-host-network.
                type: boolean
              image:
                description: >-
                  The evenkeel image to run instead of the controller's default. The controller
                  must run with --allow-custom-image.
                minLength: 1
                type: string
              imagePullPolicy:
                description: The pull policy for the image, as in a container's spec.
                enum:
                - Always
                - IfNotPresent
                - Never
                type: string
              imagePullSecrets:
                description: Secrets in this namespace with credentials for pulling the image.
                items:
                  properties:
                    name:
                      description: The Secret's name.
                      type: string
                  required:
                  - name
                  type: object
                type: array
              ingressClassName:
                description: >-
                  The class of the Ingress that is created for a hostname on a cluster without
                  the Route API.
                type: string
              loadbalancers:
                description: The ports to serve, with one entry for each port and protocol.
                items:
                  description: One port to listen on, and the upstream servers behind it.
                  properties:
                    allowedSources:
                      description: >-
                        The client addresses and CIDR networks to allow. By default, DNS allows only
                        private addresses, and other protocols allow everyone. This works only if the pods
                        see the client's address, which they do not behind a hostname. The
                        SourcesEnforced condition reports whether they do.
                      items:
                        maxLength: 49
                        pattern: ^[0-9a-fA-F.:]+(/[0-9]{1,3})?$
                        type: string
                      maxItems: 1024
                      minItems: 1
                      type: array
                    balance:
                      description: >-
                        The load-balancing method. The default is client-ip for NTP, and round-robin
                        otherwise.
                      enum:
                      - round-robin
                      - least-conn
                      - random-two
                      - least-latency
                      - client-ip
                      type: string
                    config:
                      description: "More settings, in evenkeel's TOML: a [listener] table, and any [pool.NAME], [limit.NAME], [variable.NAME] and [cache.NAME] tables. They cannot name files or environment variables."
                      maxLength: 16384
                      type: string
                    externalTrafficPolicy:
                      description: >-
                        The Service's external traffic policy. Local preserves the client's address,
                        and is the default for DNS, for NTP, and for entries with allowedSources.
                      enum:
                      - Cluster
                      - Local
                      type: string
                    forwardingHeaders:
                      description: "For HTTP: set writes X-Forwarded-For and X-Forwarded-Proto, and removes a client's own forwarding headers. pass leaves those of every client as they are, and adds none. The default is set if there are trustedProxies, and pass otherwise."
                      enum:
                      - set
                      - pass
                      type: string
                    healthCheck:
                      description: >-
                        Active health checks. By default, HTTP upstreams get a TCP connect check, DNS
                        and NTP upstreams get a query, and TCP and UDP upstreams are not checked.
                      properties:
                        expect:
                          description: Text that the reply must contain.
                          type: string
                        fall:
                          description: >-
                            The number of consecutive failed checks that mark an upstream as down. The
                            default is 2.
                          maximum: 65535
                          minimum: 1
                          type: integer
                        host:
                          description: "For http checks: the Host header to send."
                          type: string
                        interval:
                          description: The time between checks. The default is 2s, or 16s for NTP.
                          pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                          type: string
                        path:
                          description: "For http checks: the path to request."
                          type: string
                        port:
                          description: The port to check, if it is not the upstream's own.
                          maximum: 65535
                          minimum: 1
                          type: integer
                        queryName:
                          description: "For dns checks: the name to query."
                          type: string
                        rise:
                          description: >-
                            The number of consecutive successful checks that mark an upstream as up again.
                            The default is 2.
                          maximum: 65535
                          minimum: 1
                          type: integer
                        send:
                          description: "For tcp and udp checks: the text to send."
                          type: string
                        timeout:
                          description: The time after which a check fails. The default is 1s.
                          pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                          type: string
                        type:
                          description: >-
                            The type of check. The default is http if path is set, and otherwise depends on
                            the entry's protocol.
                          enum:
                          - none
                          - tcp
                          - http
                          - udp
                          - dns
                          - ntp
                          type: string
                      type: object
                    hostname:
                      description: "For HTTP: the host name under which to expose this entry, with a Route on OpenShift and with an Ingress elsewhere."
                      maxLength: 253
                      type: string
                    ingressAnnotations:
                      additionalProperties:
                        type: string
                      description: Annotations for the Ingress that is created for hostname.
                      type: object
                    nodeport:
                      description: The node port that exposes this entry on every node.
                      maximum: 65535
                      minimum: 1
                      type: integer
                    port:
                      description: The port that the pods listen on and the Service exposes.
                      maximum: 65535
                      minimum: 1
                      type: integer
                    protocol:
                      description: >-
                        The protocol to serve. DNS listens on both UDP and TCP. DNS and NTP balance
                        each query separately, and use real queries as health checks.
                      enum:
                      - HTTP
                      - TCP
                      - UDP
                      - DNS
                      - NTP
                      type: string
                    proxyProtocol:
                      description: >-
                        Settings for the PROXY protocol, which passes a client's address through a
                        proxy.
                      properties:
                        acceptFrom:
                          description: The networks of trusted proxies, whose connections begin with a PROXY header.
                          items:
                            type: string
                          type: array
                        send:
                          description: The version of the PROXY header to send to upstreams. UDP needs v2.
                          enum:
                          - v1
                          - v2
                          type: string
                      type: object
                    routeAnnotations:
                      additionalProperties:
                        type: string
                      description: Annotations for the OpenShift Route that is created for hostname.
                      type: object
                    routes:
                      description: "For HTTP, TCP and DNS: other backends, chosen by host, path or zone. The most specific route wins, and the entry's own upstreams get the rest."
                      items:
                        description: A part of an entry's traffic, and the upstream servers behind it.
                        properties:
                          balance:
                            description: The load-balancing method. The default is round-robin.
                            enum:
                            - round-robin
                            - least-conn
                            - random-two
                            - least-latency
                            - client-ip
                            type: string
                          healthCheck:
                            description: >-
                              Active health checks of the route's upstreams, with the same defaults as for an
                              entry.
                            properties:
                              expect:
                                description: Text that the reply must contain.
                                type: string
                              fall:
                                description: >-
                                  The number of consecutive failed checks that mark an upstream as down. The
                                  default is 2.
                                maximum: 65535
                                minimum: 1
                                type: integer
                              host:
                                description: "For http checks: the Host header to send."
                                type: string
                              interval:
                                description: The time between checks. The default is 2s, or 16s for NTP.
                                pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                                type: string
                              path:
                                description: "For http checks: the path to request."
                                type: string
                              port:
                                description: The port to check, if it is not the upstream's own.
                                maximum: 65535
                                minimum: 1
                                type: integer
                              queryName:
                                description: "For dns checks: the name to query."
                                type: string
                              rise:
                                description: >-
                                  The number of consecutive successful checks that mark an upstream as up again.
                                  The default is 2.
                                maximum: 65535
                                minimum: 1
                                type: integer
                              send:
                                description: "For tcp and udp checks: the text to send."
                                type: string
                              timeout:
                                description: The time after which a check fails. The default is 1s.
                                pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                                type: string
                              type:
                                description: >-
                                  The type of check. The default is http if path is set, and otherwise depends on
                                  the entry's protocol.
                                enum:
                                - none
                                - tcp
                                - http
                                - udp
                                - dns
                                - ntp
                                type: string
                            type: object
                          host:
                            description: "For HTTP: the host to match. For TCP: the TLS server name (SNI) to match. It may be a wildcard, such as *.example.com."
                            type: string
                          name:
                            description: >-
                              The route's name, which follows the entry's in the name of its pool, as in
                              http-80-api. The default is route-N, where N is its index.
                            type: string
                          path:
                            description: "For HTTP: the path prefix to match, by whole segments. The path is passed on unchanged."
                            type: string
                          upstreamHost:
                            description: "For HTTP: the Host header to send to the route's upstreams instead of the client's."
                            type: string
                          upstreamService:
                            description: A Service in this namespace whose ready pods are the route's upstreams.
                            properties:
                              name:
                                description: The name of a Service in this namespace.
                                type: string
                              port:
                                description: The number or the name of one of the Service's ports.
                                x-kubernetes-int-or-string: true
                            required:
                            - name
                            - port
                            type: object
                          upstreamTls:
                            description: Uses TLS to the route's upstreams.
                            properties:
                              ca:
                                description: >-
                                  The certificate authorities that the upstreams are verified against. The
                                  default is the public ones.
                                properties:
                                  configMapName:
                                    description: >-
                                      The name of a ConfigMap in this namespace that has the certificates. Use it
                                      instead of secretName.
                                    type: string
                                  key:
                                    description: The key that has the certificates, in PEM. The default is ca.crt.
                                    type: string
                                  secretName:
                                    description: The name of a Secret in this namespace that has the certificates.
                                    type: string
                                type: object
                              clientSecretName:
                                description: >-
                                  The name of a Secret in this namespace with the tls.crt and tls.key to present
                                  to the upstreams.
                                type: string
                              insecureSkipVerify:
                                description: Whether any certificate is accepted.
                                type: boolean
                              serverName:
                                description: >-
                                  The name that is sent as SNI, and that the upstreams' certificates must match.
                                  The default is NAME.NAMESPACE.svc with upstreamService, and otherwise each
                                  upstream's host.
                                type: string
                            type: object
                          upstreams:
                            description: The route's backend servers, written like those of an entry.
                            items:
                              maxLength: 300
                              type: string
                            maxItems: 256
                            minItems: 1
                            type: array
                          zone:
                            description: "For DNS: the zone to match, which includes all names below it."
                            type: string
                        type: object
                      maxItems: 128
                      type: array
                    serviceAnnotations:
                      additionalProperties:
                        type: string
                      description: Annotations for the Service.
                      type: object
                    serviceType:
                      description: >-
                        The type of the Service. The default is NodePort if nodeport is set, and
                        ClusterIP otherwise. Entries share a Service if they have the same port, or if the spec
                        has service.
                      enum:
                      - ClusterIP
                      - NodePort
                      - LoadBalancer
                      type: string
                    timeouts:
                      description: Timeouts. Each is a duration such as 500ms, 30s or 1h.
                      properties:
                        connect:
                          description: How long to wait for a connection to an upstream. The default is 5s.
                          pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                          type: string
                        idle:
                          description: >-
                            How long a connection or a UDP flow may be idle before it is closed. The
                            default is 65s for HTTP, 1h for TCP, and 10m for UDP.
                          pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                          type: string
                        response:
                          description: "For HTTP, DNS and NTP: how long to wait for an upstream's response."
                          pattern: ^([0-9]+(ms|s|m|h|d) ?)+$
                          type: string
                      type: object
                    tls:
                      description: Terminates TLS for HTTP, TCP or DNS. With TLS, DNS listens only on TCP.
                      properties:
                        additionalSecretNames:
                          description: >-
                            More such Secrets, for other host names. Each client gets the certificate that
                            matches the name it asks for.
                          items:
                            type: string
                          maxItems: 64
                          type: array
                        clientCa:
                          description: "Turns on mutual TLS: each client needs a certificate from one of these certificate authorities."
                          properties:
                            configMapName:
                              description: >-
                                The name of a ConfigMap in this namespace that has the certificates. Use it
                                instead of secretName.
                              type: string
                            key:
                              description: The key that has the certificates, in PEM. The default is ca.crt.
                              type: string
                            secretName:
                              description: The name of a Secret in this namespace that has the certificates.
                              type: string
                          type: object
                        secretName:
                          description: >-
                            The name of a Secret in this namespace with tls.crt and tls.key. A renewed
                            certificate is loaded automatically.
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          type: string
                      required:
                      - secretName
                      type: object
                    trustedProxies:
                      description: "For HTTP: the addresses and CIDR networks of proxies, such as the ingress controller, whose forwarding headers are kept and extended."
                      items:
                        type: string
                      maxItems: 1024
                      minItems: 1
                      type: array
                    upstreamHost:
                      description: "For HTTP: the Host header to send to upstreams instead of the client's."
                      maxLength: 300
                      pattern: ^[A-Za-z0-9._-]+(:[0-9]+)?$
                      type: string
                    upstreamService:
                      description: >-
                        A Service in this namespace whose ready pods are the upstreams, together with
                        any that are listed. Pods that are terminating are drained.
                      properties:
                        name:
                          description: The name of a Service in this namespace.
                          type: string
                        port:
                          description: The number or the name of one of the Service's ports.
                          x-kubernetes-int-or-string: true
                      required:
                      - name
                      - port
                      type: object
                    upstreamTls:
                      description: "For HTTP, TCP and DNS: uses TLS to the upstreams. An empty object verifies them against the public certificate authorities."
                      properties:
                        ca:
                          description: >-
                            The certificate authorities that the upstreams are verified against. The
                            default is the public ones.
                          properties:
                            configMapName:
                              description: >-
                                The name of a ConfigMap in this namespace that has the certificates. Use it
                                instead of secretName.
                              type: string
                            key:
                              description: The key that has the certificates, in PEM. The default is ca.crt.
                              type: string
                            secretName:
                              description: The name of a Secret in this namespace that has the certificates.
                              type: string
                          type: object
                        clientSecretName:
                          description: >-
                            The name of a Secret in this namespace with the tls.crt and tls.key to present
                            to the upstreams.
                          type: string
                        insecureSkipVerify:
                          description: Whether any certificate is accepted.
                          type: boolean
                        serverName:
                          description: >-
                            The name that is sent as SNI, and that the upstreams' certificates must match.
                            The default is NAME.NAMESPACE.svc with upstreamService, and otherwise each
                            upstream's host.
                          type: string
                      type: object
                    upstreams:
                      description: >-
                        The backend servers. Each is host:port, optionally followed by weight=N,
                        backup, down, max_conns=N, max_fails=N and fail_timeout=TIME. For HTTP, DNS and NTP,
                        the port defaults to 80, 53 and 123. With upstreamTls, it defaults to 443 for HTTP
                        and 853 for DNS.
                      items:
                        maxLength: 300
                        type: string
                      maxItems: 256
                      minItems: 1
                      type: array
                  required:
                  - protocol
                  - port
                  type: object
                  x-kubernetes-validations:
                  - message: an entry needs upstreams, upstreamService, routes or config
                    rule: >-
                      has(self.upstreams) || has(self.upstreamService) || has(self.routes) ||
                      has(self.config)
                  - message: a TCP or UDP upstream needs a port
                    rule: "!has(self.upstreams) || !(self.protocol in ['TCP', 'UDP']) || self.upstreams.all(upstream, upstream.contains(':'))"
                  - message: tls needs protocol HTTP, TCP or DNS
                    rule: "!has(self.tls) || !(self.protocol in ['UDP', 'NTP'])"
                  - message: upstreamHost needs protocol HTTP
                    rule: "!has(self.upstreamHost) || self.protocol == 'HTTP'"
                  - message: nodeport needs serviceType NodePort or LoadBalancer
                    rule: "!has(self.nodeport) || !has(self.serviceType) || self.serviceType != 'ClusterIP'"
                  - message: >-
                      an upstream must be host:port, such as 192.0.2.1:8080, with no scheme and a
                      port from 1 to 65535; only weight=N, backup, down, max_conns=N, max_fails=N and
                      fail_timeout=TIME may follow it
                    rule: "!has(self.upstreams) || [0, 1, 2, 3, 4, 5, 6, 7].all(i, i >= size(self.upstreams) || self.upstreams[i].matches(r'^\\s*(\\[[0-9A-Fa-f:.]+\\]|[A-Za-z0-9._-]+)(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(\\s+(backup|down|resolve|(weight|max_conns|max_fails)=[0-9]+|fail_timeout=[0-9a-z]+))*\\s*$'))"
                  - message: >-
                      an upstream must be host:port, such as 192.0.2.1:8080, with no scheme and a
                      port from 1 to 65535; only weight=N, backup, down, max_conns=N, max_fails=N and
                      fail_timeout=TIME may follow it
                    rule: "!has(self.upstreams) || [8, 9, 10, 11, 12, 13, 14, 15].all(i, i >= size(self.upstreams) || self.upstreams[i].matches(r'^\\s*(\\[[0-9A-Fa-f:.]+\\]|[A-Za-z0-9._-]+)(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(\\s+(backup|down|resolve|(weight|max_conns|max_fails)=[0-9]+|fail_timeout=[0-9a-z]+))*\\s*$'))"
                  - message: >-
                      an upstream must be host:port, such as 192.0.2.1:8080, with no scheme and a
                      port from 1 to 65535; only weight=N, backup, down, max_conns=N, max_fails=N and
                      fail_timeout=TIME may follow it
                    rule: "!has(self.upstreams) || [16, 17, 18, 19, 20, 21, 22, 23].all(i, i >= size(self.upstreams) || self.upstreams[i].matches(r'^\\s*(\\[[0-9A-Fa-f:.]+\\]|[A-Za-z0-9._-]+)(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(\\s+(backup|down|resolve|(weight|max_conns|max_fails)=[0-9]+|fail_timeout=[0-9a-z]+))*\\s*$'))"
                  - message: >-
                      an upstream must be host:port, such as 192.0.2.1:8080, with no scheme and a
                      port from 1 to 65535; only weight=N, backup, down, max_conns=N, max_fails=N and
                      fail_timeout=TIME may follow it
                    rule: "!has(self.upstreams) || [24, 25, 26, 27, 28, 29, 30, 31].all(i, i >= size(self.upstreams) || self.upstreams[i].matches(r'^\\s*(\\[[0-9A-Fa-f:.]+\\]|[A-Za-z0-9._-]+)(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(\\s+(backup|down|resolve|(weight|max_conns|max_fails)=[0-9]+|fail_timeout=[0-9a-z]+))*\\s*$'))"
                maxItems: 128
                type: array
                x-kubernetes-validations:
                - message: two entries use the same port, both over TCP or both over UDP
                  rule: >-
                    self.all(a, self.exists_one(b, a.port == b.port && ((a.protocol in ['UDP',
                    'NTP']) == (b.protocol in ['UDP', 'NTP']) || (a.protocol == 'DNS' && !has(a.tls)) ||
                    (b.protocol == 'DNS' && !has(b.tls)))))
                - message: two ports have the same nodeport
                  rule: >-
                    self.all(a, !has(a.nodeport) || self.all(b, !has(b.nodeport) || a.nodeport !=
                    b.nodeport || a.port == b.port))
              log:
                description: The settings of the pods' logs.
                properties:
                  access:
                    description: >-
                      The format of the access log of all entries. The default is combined for HTTP,
                      and none otherwise.
                    enum:
                    - none
                    - combined
                    - json
                    type: string
                  format:
                    description: The format of the error log. The default is text.
                    enum:
                    - text
                    - json
                    - nginx
                    type: string
                  level:
                    description: The lowest severity that is written to the error log. The default is info.
                    enum:
                    - error
                    - warn
                    - info
                    - debug
                    type: string
                type: object
              nginx_image:
                description: >-
                  Ignored. It is accepted so that resources written for the nginx-based operator
                  apply unchanged.
                type: string
              nodeSelector:
                additionalProperties:
                  type: string
                description: Labels that a node must have to run the pods.
                type: object
              podAnnotations:
                additionalProperties:
                  type: string
                description: Annotations for the pods.
                type: object
              podLabels:
                additionalProperties:
                  type: string
                description: Labels for the pods.
                type: object
              priorityClassName:
                description: The pods' priority class.
                type: string
              resources:
                description: >-
                  The resource requests and limits of each pod. A CPU limit also sets the number
                  of worker threads.
                properties:
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: "The most that a pod may use, such as memory: 128Mi."
                    type: object
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: "The resources to reserve, such as cpu: 100m and memory: 32Mi."
                    type: object
                type: object
              service:
                description: >-
                  Creates one Service for all ports, so that they share an address. Without it,
                  each port has a Service of its own.
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: Annotations for the Service. They are added to the entries' serviceAnnotations.
                    type: object
                  clusterIP:
                    description: A static cluster IP. It cannot be changed later.
                    type: string
                  externalIPs:
                    description: More IP addresses for which the nodes accept the Service's traffic.
                    items:
                      type: string
                    maxItems: 64
                    type: array
                  externalTrafficPolicy:
                    description: The Service's external traffic policy. It overrides those of the entries.
                    enum:
                    - Cluster
                    - Local
                    type: string
                  ipFamilies:
                    description: The IP versions of the Service, with the primary one first.
                    items:
                      enum:
                      - IPv4
                      - IPv6
                      type: string
                    maxItems: 2
                    type: array
                  ipFamilyPolicy:
                    description: Whether the Service has addresses of one IP version or of both.
                    enum:
                    - SingleStack
                    - PreferDualStack
                    - RequireDualStack
                    type: string
                  loadBalancerClass:
                    description: The class of the load balancer. It cannot be changed later.
                    type: string
                  loadBalancerIP:
                    description: The static IP address to ask the load balancer for.
                    type: string
                  type:
                    description: >-
                      The type of the Service. The default is LoadBalancer if loadBalancerIP or
                      loadBalancerClass is set, and otherwise the most exposed type of the entries.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                type: object
              serviceAccountName:
                description: The pods' service account. Its token is never mounted.
                type: string
              size:
                default: 1
                description: The number of balancer pods. It has no effect with daemonSet.
                maximum: 10000
                minimum: 0
                type: integer
              tolerations:
                description: The pods' tolerations, as in a pod's spec.
                items:
                  description: Copied into the pod's spec unchanged, and validated there by the API server.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              topologySpreadConstraints:
                description: >-
                  The pods' spread constraints, as in a pod's spec. By default, the pods are
                  spread over nodes and zones where possible.
                items:
                  description: Copied into the pod's spec unchanged, and validated there by the API server.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
          status:
            description: The state of the load balancer, as the controller last observed it.
            properties:
              address:
                description: >-
                  The first two addresses, separated by a comma. They are cluster IPs only if
                  there are no others.
                type: string
              addresses:
                description: >-
                  The IP addresses and host names at which clients reach the load balancer. Those
                  for clients outside the cluster come first.
                items:
                  type: string
                type: array
              conditions:
                description: >-
                  Ready is true if every pod serves the current config. UpstreamsHealthy is true
                  if every upstream is checked and none is down. Exposed is true if every Route is
                  admitted, and every Ingress and LoadBalancer has an address. SourcesEnforced is
                  true if allowedSources is checked against the real client's address.
                  FastPathActive is true if every pod forwards its UDP, DNS and NTP in the kernel.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    message:
                      description: A human-readable explanation of the status.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this condition describes.
                      type: integer
                    reason:
                      description: The reason for the status, as one CamelCase word.
                      type: string
                    status:
                      description: "Whether the condition holds: True, False or Unknown."
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The type of the condition, such as Ready.
                      type: string
                  type: object
                type: array
              healthyUpstreams:
                description: >-
                  The number of upstreams that have passed a health check, and that no pod
                  reports as down or draining.
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
              readyReplicas:
                description: The number of pods that are ready for traffic.
                type: integer
              replicas:
                description: The number of pods.
                type: integer
              selector:
                description: The label selector of the pods, for use by an autoscaler.
                type: string
              uncheckedUpstreams:
                description: The number of upstreams that get traffic without having passed a health check.
                minimum: 0
                type: integer
              upstreams:
                description: >-
                  The number of upstreams in all entries. A host name counts once for each of its
                  addresses.
                minimum: 0
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.size
        statusReplicasPath: .status.replicas
      status: {}
