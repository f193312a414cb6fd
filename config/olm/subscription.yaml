# For the namespace evenkeel-system. With no targetNamespaces, the controller watches all.
apiVersion: operators.coreos.com/v1alpha1
kind: CatalogSource
metadata: {name: evenkeel, namespace: evenkeel-system}
spec:
  sourceType: grpc
  image: evenkeel-catalog:0.1.0
  displayName: evenkeel
  grpcPodConfig: {securityContextConfig: restricted}
---
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata: {name: evenkeel, namespace: evenkeel-system}
spec: {}
---
apiVersion: operators.coreos.com/v1alpha1
kind: Subscription
metadata: {name: evenkeel, namespace: evenkeel-system}
spec: {name: evenkeel, channel: candidate, source: evenkeel, sourceNamespace: evenkeel-system}
