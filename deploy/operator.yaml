# Written by `make generate` from charts/triton-lora-operator.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton-lora-operator
  namespace: triton-lora
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-lora-operator
      app.kubernetes.io/instance: triton-lora-operator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: triton-lora-operator
  namespace: triton-lora
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: triton-lora-operator
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - namespaces
  resourceNames:
  - kube-system
  verbs:
  - get
- apiGroups:
  - triton-lora.dev
  resources:
  - tritonpools
  - basemodels
  - loraadapters
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - triton-lora.dev
  resources:
  - loraadapters
  verbs:
  - patch
- apiGroups:
  - triton-lora.dev
  resources:
  - tritonpools/status
  - basemodels/status
  - loraadapters/status
  verbs:
  - update
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - configmaps
  resourceNames:
  - triton-lora-records
  verbs:
  - get
  - create
  - patch
- apiGroups:
  - ''
  resources:
  - services
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices/restricted
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: triton-lora-operator:admin
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
rules:
- apiGroups:
  - triton-lora.dev
  resources:
  - tritonpools
  - basemodels
  - loraadapters
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - triton-lora.dev
  resources:
  - loraadapters
  - basemodels
  - tritonpools
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
- apiGroups:
  - triton-lora.dev
  resources:
  - loraadapters/scale
  verbs:
  - get
  - update
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: triton-lora-operator:author
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'
rules:
- apiGroups:
  - triton-lora.dev
  resources:
  - tritonpools
  - basemodels
  - loraadapters
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - triton-lora.dev
  resources:
  - loraadapters
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
- apiGroups:
  - triton-lora.dev
  resources:
  - loraadapters/scale
  verbs:
  - get
  - update
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: triton-lora-operator:viewer
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
    rbac.authorization.k8s.io/aggregate-to-view: 'true'
rules:
- apiGroups:
  - triton-lora.dev
  resources:
  - tritonpools
  - basemodels
  - loraadapters
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: triton-lora-operator
subjects:
- kind: ServiceAccount
  name: triton-lora-operator
  namespace: triton-lora
metadata:
  name: triton-lora-operator
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: triton-lora-operator:lease
  namespace: triton-lora
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - triton-lora-operator
  verbs:
  - get
  - update
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: triton-lora-operator:lease
subjects:
- kind: ServiceAccount
  name: triton-lora-operator
  namespace: triton-lora
metadata:
  name: triton-lora-operator:lease
  namespace: triton-lora
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
---
apiVersion: v1
kind: Service
metadata:
  name: triton-lora-operator
  namespace: triton-lora
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
  ports:
  - name: metrics
    port: 8479
    targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-lora-operator
  namespace: triton-lora
  labels:
    app.kubernetes.io/name: triton-lora-operator
    app.kubernetes.io/instance: triton-lora-operator
    app.kubernetes.io/version: 0.3.0
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-lora-operator
      app.kubernetes.io/instance: triton-lora-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: triton-lora-operator
        app.kubernetes.io/name: triton-lora-operator
        app.kubernetes.io/version: 0.3.0
    spec:
      serviceAccountName: triton-lora-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys:
        - pod-template-hash
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: triton-lora-operator
            app.kubernetes.io/instance: triton-lora-operator
      - topologyKey: topology.kubernetes.io/zone
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys:
        - pod-template-hash
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: triton-lora-operator
            app.kubernetes.io/instance: triton-lora-operator
      containers:
      - name: operator
        command:
        - triton-lora
        - operator
        image: triton-lora-operator:0.3.0
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          limits:
            memory: 1Gi
          requests:
            cpu: 100m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        env:
        - name: TRITON_LORA_BUILDER_IMAGE
          value: triton-lora-builder:0.3.0
        - name: TRITON_LORA_TENSORRT_IMAGE
          value: triton-lora-tensorrt-builder:0.3.0
        - name: TRITON_LORA_TENSORRT_LLM_IMAGE
          value: triton-lora-tensorrt-llm-builder:0.3.0
        - name: TRITON_LORA_IMAGE_PULL_POLICY
          value: IfNotPresent
        - name: TRITON_LORA_IMAGE_PULL_SECRETS
          value: '[]'
        - name: TRITON_LORA_DEFAULT_BACKEND
          value: tensorrt
        - name: TRITON_LORA_NAMESPACES
          value: '[]'
        - name: TRITON_LORA_CLUSTER_READS
          value: 'true'
        - name: TRITON_LORA_LEASE_NAME
          value: triton-lora-operator
        - name: TRITON_LORA_LEASE_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: TRITON_LORA_LEASE_SECONDS
          value: '15'
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: POD_UID
          valueFrom:
            fieldRef:
              fieldPath: metadata.uid
        - name: TRITON_LORA_IDENTITY
          value: $(POD_NAME)_$(POD_UID)
        - name: TRITON_LORA_HTTP_HOST
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: TRITON_LORA_HTTP_PORT
          value: '8479'
        - name: TRITON_LORA_LOG_FORMAT
          value: json
        - name: TRITON_LORA_LOG_LEVEL
          value: info
        ports:
        - name: http
          containerPort: 8479
        startupProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 150
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 2
          timeoutSeconds: 5
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 10
          timeoutSeconds: 5
