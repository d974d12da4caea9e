# Triton as the operator needs it. Replace the bucket, the region and the image.
# The Secret `store` holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and `triton-api-key` holds
# a random `key`. Here Triton reads the store itself. See docs/guides/sidecar.md to keep the keys from it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 2
  # After a change of image, new pods may have to wait for their engines.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: triton}
  template:
    metadata:
      labels: {app: triton}
    spec:
      automountServiceAccountToken: false
      # The preStop sleep, and then Triton's own 30 s for requests in flight.
      terminationGracePeriodSeconds: 45
      # NVIDIA's images have the user 1000. On OpenShift, leave runAsUser out.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:25.10-py3
          command:
            - tritonserver
            - --model-repository=s3://models/triton
            # The operator loads and unloads the models.
            - --model-control-mode=explicit
            # Without this, one failed load would take the replica out of the Service for good.
            - --strict-readiness=false
            # The configs are complete, and this way a load error carries TensorRT's own message.
            - --disable-auto-complete-config
            # Without these, any client could load code of its own.
            - --http-restricted-api=model-repository,logging,trace,shared-memory:admin-key=$(KEY)
            - --grpc-restricted-protocol=model-repository,logging,trace,shared-memory:admin-key=$(KEY)
          env:
            - {name: AWS_DEFAULT_REGION, value: us-east-1}
            - {name: HOME, value: /tmp}
            - {name: ORT_DISABLE_TELEMETRY, value: "1"}
            - name: KEY
              valueFrom: {secretKeyRef: {name: triton-api-key, key: key}}
          envFrom:
            - secretRef: {name: store}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # An empty Triton calls itself ready. The operator loads this readiness model last.
          readinessProbe:
            httpGet: {path: /v2/models/triton-lora-ready/ready, port: http}
            periodSeconds: 2
          # Triton refuses new connections at once on SIGTERM, before the Service has dropped the pod.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 500m, memory: 4Gi, ephemeral-storage: 10Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: triton
spec:
  selector: {app: triton}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
