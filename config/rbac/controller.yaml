# What the controller may do where it watches. The chart and the bundle have copies, which a test holds to this file.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evenkeel-controller
rules:
  - {apiGroups: [fcloudy.com], resources: [nginxlbs], verbs: [list, watch]}
  - {apiGroups: [fcloudy.com], resources: [nginxlbs/status], verbs: [patch]}
  # Where owner references are enforced, changing one takes `delete` too.
  - {apiGroups: [""], resources: [configmaps, services], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [route.openshift.io], resources: [routes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [route.openshift.io], resources: [routes/custom-host], verbs: [create, update]}
  # An annotation makes the kubelet refresh a pod's ConfigMap at once.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  # The ready pods of a Service can be an entry's upstreams.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # An autoscaler that targets a balancer's Deployment gets a warning Event.
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
