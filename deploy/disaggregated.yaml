# A prefill server and a decode server behind vllm-router. kubernetes.yaml explains what the two
# share, and docs/production.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b-prefill
spec:
  replicas: 1 # The router takes each Service for one server.
  strategy: {type: Recreate}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: qwen3-8b-disaggregated, role: prefill}
  template:
    metadata:
      labels: {app: qwen3-8b-disaggregated, role: prefill}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-ascend-spec:latest
          imagePullPolicy: IfNotPresent
          args:
            - vllm
            - serve
            - Qwen/Qwen3-8B
            - '--speculative-config={"model": "z-lab/Qwen3-8B-DFlash-b16", "num_speculative_tokens": 7}'
            - '--kv-transfer-config={"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"}'
            - --shutdown-timeout=120
            - --api-server-count=1
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: vllm-api-key, key: key}}
            - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits:
              huawei.com/Ascend910: 1
          startupProbe:
            httpGet: &health {path: "/health_generate?timeout_s=20", port: http}
            timeoutSeconds: 25
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            {httpGet: *health, timeoutSeconds: 25, periodSeconds: 10, failureThreshold: 1}
          livenessProbe:
            {httpGet: *health, timeoutSeconds: 25, periodSeconds: 30, failureThreshold: 4}
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
            - {name: card-addresses, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache
          emptyDir: {}
        - name: card-addresses
          hostPath: {path: /etc/hccn.conf, type: File}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3-8b-prefill
spec:
  selector: {app: qwen3-8b-disaggregated, role: prefill}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b-decode
spec:
  replicas: 1 # The router takes each Service for one server.
  strategy: {type: Recreate}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: qwen3-8b-disaggregated, role: decode}
  template:
    metadata:
      labels: {app: qwen3-8b-disaggregated, role: decode}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-ascend-spec:latest
          imagePullPolicy: IfNotPresent
          args:
            - vllm
            - serve
            - Qwen/Qwen3-8B
            - '--speculative-config={"model": "z-lab/Qwen3-8B-DFlash-b16", "num_speculative_tokens": 7}'
            - '--kv-transfer-config={"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"}'
            - --shutdown-timeout=120
            - --api-server-count=1
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: vllm-api-key, key: key}}
            - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits:
              huawei.com/Ascend910: 1
          startupProbe:
            httpGet: &health {path: "/health_generate?timeout_s=20", port: http}
            timeoutSeconds: 25
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            {httpGet: *health, timeoutSeconds: 25, periodSeconds: 10, failureThreshold: 1}
          livenessProbe:
            {httpGet: *health, timeoutSeconds: 25, periodSeconds: 30, failureThreshold: 4}
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
            - {name: card-addresses, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache
          emptyDir: {}
        - name: card-addresses
          hostPath: {path: /etc/hccn.conf, type: File}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3-8b-decode
spec:
  selector: {app: qwen3-8b-disaggregated, role: decode}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b-router
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: qwen3-8b-disaggregated, role: router}
  template:
    metadata:
      labels: {app: qwen3-8b-disaggregated, role: router}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: router
          image: vllm-ascend-spec:latest
          imagePullPolicy: IfNotPresent
          command: [python3, /opt/vllm-ascend/deploy/router.py] # It needs no card, and no CANN.
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --prefill=http://qwen3-8b-prefill:8000
            - --decode=http://qwen3-8b-decode:8000
            - --worker-startup-timeout-secs=1800
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: vllm-api-key, key: key}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          # Its /health needs the key. It listens once both servers answer.
          readinessProbe:
            tcpSocket: {port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3-8b-router
spec:
  selector: {app: qwen3-8b-disaggregated, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Mooncake and the bootstrap server take no key, and the cache holds users' prompts. A policy has no
# effect on pods with `hostNetwork`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen3-8b-disaggregated
spec:
  podSelector:
    matchLabels: {app: qwen3-8b-disaggregated}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: qwen3-8b-disaggregated}
    - from:
        - podSelector:
            matchLabels: {vllm-client: "true"}
        - namespaceSelector:
            matchLabels: {vllm-client: "true"}
      ports:
        - {port: 8000}
