namespace: evenkeel-system
resources: [namespace.yaml, ../crd, ../rbac, ../manager]
# Name the image that you have pushed, here or in an overlay:
# images: [{name: evenkeel, newName: registry.example/evenkeel, newTag: 0.1.0}]
