resources: [nginxlbs.yaml]
