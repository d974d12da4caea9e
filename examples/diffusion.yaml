apiVersion: triton-lora.dev/v1alpha1
kind: BaseModel
metadata: {name: sd15-unet}
spec:
  pool: triton
  # The last part of the address is the pipeline's subfolder.
  source: {uri: hf://stable-diffusion-v1-5/stable-diffusion-v1-5/unet}
  engine: {backend: tensorrt, precision: fp16, maxBatchSize: 2, minImageSize: 256, maxImageSize: 768}
  serving:
    dynamicBatching: {maxQueueDelayMicroseconds: 2000}
  build:
    resources: {limits: {memory: 24Gi}}
    maxParallel: 2
  allowedSources:
    - prefix: pvc://loras/styles
    - prefix: hf://acme
      secretRef: {name: hugging-face}
---
apiVersion: triton-lora.dev/v1alpha1
kind: LoraAdapter
metadata: {name: watercolour}
spec:
  baseModel: sd15-unet
  source: {uri: pvc://loras/styles/watercolour.pt}
  scale: 0.8
  # The file also changes the text encoder, which this base does not have.
  skipComponents: [text_encoder]
