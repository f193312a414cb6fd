apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  name: evenkeel.v0.1.0
  annotations:
    capabilities: Seamless Upgrades
    categories: Networking
    containerImage: evenkeel:0.1.0
    description: Load balancers for TCP, UDP, HTTP, DNS and NTP
    features.operators.openshift.io/disconnected: "true"
    operatorframework.io/suggested-namespace: evenkeel-system
    alm-examples: |
      [
        {"apiVersion": "fcloudy.com/v1alpha1", "kind": "NginxLB", "metadata": {"name": "dns"},
         "spec": {"size": 2, "loadbalancers": [{"protocol": "DNS", "port": 53, "upstreams": ["192.0.2.2", "192.0.2.3"]}]}}
      ]
spec:
  displayName: evenkeel
  description: |
    Turns NginxLB resources into load balancers for TCP, UDP, HTTP, DNS and NTP. They check their upstreams, and take
    changes without a restart. Resources and objects of the nginx-based NginxLB operator are taken over in place.
  version: 0.1.0
  maturity: alpha
  minKubeVersion: 1.29.0
  keywords: [load-balancer, dns, ntp, nginx]
  provider: {name: evenkeel}
  icon:
    - mediatype: image/svg+xml
      base64data: PHN2ZyB4bWxucz0iaHR0cDovL3d3dy53My5vcmcvMjAwMC9zdmciIHZpZXdCb3g9IjAgMCA2NCA2NCI+PHBhdGggZmlsbD0iIzFmNmY4YiIgZD0iTTMwIDZ2MjZIMTJ6bTQgMCAxOCAyNkgzNHpNNCAzNmg1Nkw1MCA0OEgzNmwtNCAxMi00LTEySDE0eiIvPjwvc3ZnPg==
  installModes:
    - {type: OwnNamespace, supported: true}
    - {type: SingleNamespace, supported: true}
    - {type: MultiNamespace, supported: false}
    - {type: AllNamespaces, supported: true}
  relatedImages:
    - {name: evenkeel, image: "evenkeel:0.1.0"}
  customresourcedefinitions:
    owned:
      - name: nginxlbs.fcloudy.com
        version: v1alpha1
        kind: NginxLB
        displayName: Load balancer
        description: Ports, and the upstreams behind each.
        resources:
          - {kind: Deployment, version: v1, name: ""}
          - {kind: DaemonSet, version: v1, name: ""}
          - {kind: Service, version: v1, name: ""}
          - {kind: ConfigMap, version: v1, name: ""}
          - {kind: Route, version: v1, name: ""}
        specDescriptors:
          - path: size
            displayName: Size
            description: The number of pods.
            x-descriptors: ["urn:alm:descriptor:com.tectonic.ui:podCount"]
          - path: loadbalancers
            displayName: Entries
            description: One for each port and protocol.
          - path: service
            displayName: Service
            description: One Service for all ports, so that the entries share an address.
          - path: hostNetwork
            displayName: Host network
            description: Whether the pods listen on their nodes' own addresses. The controller has to allow it.
            x-descriptors: ["urn:alm:descriptor:com.tectonic.ui:booleanSwitch"]
          - path: daemonSet
            displayName: DaemonSet
            description: Whether one pod runs on each selected node. The controller has to allow it.
            x-descriptors: ["urn:alm:descriptor:com.tectonic.ui:booleanSwitch"]
          - path: resources
            displayName: Resources
            description: The requests and limits of each pod.
            x-descriptors: ["urn:alm:descriptor:com.tectonic.ui:resourceRequirements"]
          - path: imagePullPolicy
            displayName: Pull policy
            description: When the image is pulled.
            x-descriptors: ["urn:alm:descriptor:com.tectonic.ui:imagePullPolicy"]
        statusDescriptors:
          - path: conditions
            displayName: Conditions
            description: Whether every pod serves the current config, and whether the upstreams are up.
            x-descriptors: ["urn:alm:descriptor:io.kubernetes.conditions"]
          - path: address
            displayName: Address
            description: The address at which clients reach the balancer.
            x-descriptors: ["urn:alm:descriptor:text"]
          - path: readyReplicas
            displayName: Pods
            description: The pods that take traffic.
            x-descriptors: ["urn:alm:descriptor:com.tectonic.ui:podCount"]
          - path: healthyUpstreams
            displayName: Healthy upstreams
            description: The upstreams that are checked, and that no pod has found to be down.
  install:
    strategy: deployment
    spec:
      # OLM grants these in the watched namespace, or in all.
      permissions:
        - serviceAccountName: evenkeel-controller
          rules:
            - {apiGroups: [fcloudy.com], resources: [nginxlbs], verbs: [list, watch]}
            - {apiGroups: [fcloudy.com], resources: [nginxlbs/status], verbs: [patch]}
            - {apiGroups: [""], resources: [configmaps, services], verbs: [get, list, watch, create, patch, delete]}
            - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get, list, watch, create, patch, delete]}
            - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
            - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [get, list, watch, create, patch, delete]}
            - {apiGroups: [route.openshift.io], resources: [routes], verbs: [get, list, watch, create, patch, delete]}
            - {apiGroups: [route.openshift.io], resources: [routes/custom-host], verbs: [create, update]}
            - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
            - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
            - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
            - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
            - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
      deployments:
        - name: evenkeel-controller
          spec:
            replicas: 1
            selector:
              matchLabels: {app.kubernetes.io/name: evenkeel-controller}
            template:
              metadata:
                labels: {app.kubernetes.io/name: evenkeel-controller}
              spec:
                serviceAccountName: evenkeel-controller
                securityContext:
                  runAsNonRoot: true
                  seccompProfile: {type: RuntimeDefault}
                containers:
                  - name: controller
                    image: evenkeel:0.1.0
                    args: [controller, "--admin=:9900"]
                    env:
                      - name: RELATED_IMAGE_EVENKEEL
                        value: evenkeel:0.1.0
                      - name: WATCH_NAMESPACE
                        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['olm.targetNamespaces']"}}
                    ports: [{name: admin, containerPort: 9900}]
                    readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2}
                    livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5}
                    resources:
                      requests: {cpu: 10m, memory: 32Mi}
                      limits: {memory: 256Mi}
                    securityContext:
                      allowPrivilegeEscalation: false
                      readOnlyRootFilesystem: true
                      capabilities: {drop: [ALL]}
                    terminationMessagePolicy: FallbackToLogsOnError
