apiVersion: v1
kind: ServiceAccount
metadata:
  name: evenkeel-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evenkeel-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: evenkeel-controller}
subjects: [{kind: ServiceAccount, name: evenkeel-controller}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: evenkeel-leader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: evenkeel-leader}
subjects: [{kind: ServiceAccount, name: evenkeel-controller}]
