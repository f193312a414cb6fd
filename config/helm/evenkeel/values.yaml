# For the controller and the balancers alike. There is no published image: build and push your own.
image:
  repository: evenkeel
  # The default is the chart's appVersion.
  tag: ""
  # A digest, as in sha256:…, pins the image. The tag is then not used.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. Each has to be in this namespace, and in every one that has a balancer.
  pullSecrets: []

# The one namespace to watch, with a Role there. Empty is all of them, with a ClusterRole.
watchNamespace: ""

# Lets a resource name its own image, which can then read any TLS Secret of its namespace.
allowCustomImage: false

# These let a resource use the host's network, run as a DaemonSet, and turn on the kernel fast path.
# They apply to everyone who may create an NginxLB in a watched namespace.
allowHostNetwork: false
allowDaemonSet: false
allowFastPath: false

# Labels for every object of this chart except the CRD, for the controller's pods and Lease, and for the objects and
# pods of every balancer. They never go into a selector, and a key that a selector uses is refused.
# Put a value such as "1.0" or "007" in quotes, here and below, or YAML reads it as a number and drops the zeros.
commonLabels: {}

# Defaults for every balancer that the controller runs. A change replaces the pods that it applies to.
balancerDefaults:
  # Labels for the balancers' objects and pods, and for the controller's Lease. They override commonLabels.
  labels: {}
  # Each applies where a resource has neither a request nor a limit of that name.
  #   requests: {cpu: 100m, memory: 64Mi}
  resources:
    requests: {}
    limits: {}

# Adds NginxLB to the roles view, edit and admin. That takes ClusterRoles, whatever is watched.
aggregateRoles: true

# For the controller's metrics. It needs the Prometheus operator's CRDs.
serviceMonitor:
  enabled: false
  labels: {}

# A PodMonitor for the balancers in all watched namespaces. It needs the Prometheus operator's CRDs.
podMonitor:
  enabled: false
  # The labels by which your Prometheus selects its PodMonitors.
  labels: {}
  # The time between scrapes, such as 30s. The default is that of Prometheus.
  interval: ""

# A PrometheusRule with the alerts of monitoring/alerts.yaml. It needs the Prometheus operator's CRDs.
prometheusRule:
  enabled: false
  # The labels by which your Prometheus selects its rules.
  labels: {}

# The controller's service account. The chart binds its roles to this account, whoever has created it.
serviceAccount:
  create: true
  # The default is RELEASE-controller. A name is required if create is false.
  name: ""
  annotations: {}

# The controller's log. A balancer has its log settings in its resource.
log:
  # One of error, warn, info and debug. The default is info.
  level: ""
  # One of text, json and nginx. The default is text.
  format: ""

# The controller's pods. One leads, and any others stand by.
replicas: 1
# These labels override commonLabels.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {memory: 256Mi}
nodeSelector: {}
tolerations: []
affinity: {}

# NginxLB resources by name, each as its spec. They go into watchNamespace, or else the release's.
#   dns:
#     loadbalancers: [{protocol: DNS, port: 53, upstreams: [192.0.2.2, 192.0.2.3]}]
balancers: {}
