# The three targets of the Dockerfile. An empty tag stands for the chart's appVersion.
images:
  operator:
    repository: triton-lora-operator
    tag: ""
  # Runs the snapshot, inspect and export Jobs, and the builds for onnxruntime.
  builder:
    repository: triton-lora-builder
    tag: ""
  # Runs the builds for tensorrt. The server's release is added to the tag, as in 0.1.0-25.10.
  tensorrtBuilder:
    repository: triton-lora-tensorrt-builder
    tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must also exist in each namespace where Jobs run.
  pullSecrets: []

# For BaseModels that name no backend: tensorrt or onnxruntime.
defaultBackend: tensorrt

crds:
  # They are upgraded with the chart and kept when it is uninstalled.
  install: true

serviceAccount:
  # For a cloud identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi

extraEnv: []
nodeSelector: {}
tolerations: []
