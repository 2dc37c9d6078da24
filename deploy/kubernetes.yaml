# One server on one card, for a cluster with Huawei's device plugin and Ascend Docker Runtime.
# docs/production.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b
spec:
  replicas: 1
  strategy:
    # A new pod cannot start until an old one frees its card. With spare cards, use 1 and 0.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: qwen3-8b}
  template:
    metadata:
      labels: {app: qwen3-8b}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Kubernetes would set VLLM_PORT to a URL for any Service named vllm, and vLLM reads it.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than the preStop sleep and --shutdown-timeout together.
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-ascend-spec:latest # Built from the Dockerfile. Name your registry's copy.
          imagePullPolicy: IfNotPresent
          # Not `command`, which would skip the entry point that sets CANN's environment.
          args:
            - vllm
            - serve
            - Qwen/Qwen3-8B
            - --speculative-config
            - '{"model": "z-lab/Qwen3-8B-DFlash-b16", "num_speculative_tokens": 7}'
            - --shutdown-timeout
            - "120"
            - --api-server-count # With several, SIGTERM breaks streams whatever the timeout.
            - "1"
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: vllm-api-key, key: key}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits:
              huawei.com/Ascend910: 1 # One for each rank.
          # /health answers 200 even when the engine has hung.
          startupProbe:
            httpGet: {path: "/health_generate?timeout_s=20", port: http}
            timeoutSeconds: 25
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: "/health_generate?timeout_s=20", port: http}
            timeoutSeconds: 25
            periodSeconds: 10
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: "/health_generate?timeout_s=20", port: http}
            timeoutSeconds: 25
            periodSeconds: 30
            failureThreshold: 4
          lifecycle:
            preStop: # The Service goes on sending requests for a moment.
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache # The weights. Use a persistent volume, or each new pod downloads them.
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3-8b
spec:
  selector: {app: qwen3-8b}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The key does not guard every route, and no other port takes one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen3-8b
spec:
  podSelector:
    matchLabels: {app: qwen3-8b}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {vllm-client: "true"}
        - namespaceSelector:
            matchLabels: {vllm-client: "true"}
      ports:
        - {port: 8000}
