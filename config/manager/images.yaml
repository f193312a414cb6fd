# Lets one entry of `images` set the balancers' image along with the controller's own.
images:
  - {kind: Deployment, path: "spec/template/spec/containers[]/env[]/value"}
