resources: [controller.yaml, leader.yaml, tenants.yaml, bindings.yaml]
