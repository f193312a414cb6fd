resources: [deployment.yaml]
configurations: [images.yaml]
