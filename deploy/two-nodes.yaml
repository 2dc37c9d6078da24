# One model on two A2 nodes, as a LeaderWorkerSet. kubernetes.yaml explains what the two share, and
# docs/production.md says what to change.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-v3
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart # A rank cannot rejoin the others.
    leaderTemplate:
      metadata:
        labels: {app: deepseek-v3, role: leader}
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 150
        containers:
          - name: vllm
            image: &image vllm-ascend-spec:latest
            imagePullPolicy: IfNotPresent
            args:
              - vllm
              - serve
              - /models/DeepSeek-V3-W8A8
              - --tensor-parallel-size=8
              - --data-parallel-size=2
              - --enable-expert-parallel
              - --max-model-len=32768
              - --max-num-seqs=64
              - '--speculative-config={"method": "mtp", "num_speculative_tokens": 2}'
              - --nnodes=2
              - --node-rank=0
              - --master-addr=$(VLLM_HOST_IP) # It binds to this, so a name will not do.
              - --shutdown-timeout=120
              - --api-server-count=1
            env:
              - name: VLLM_API_KEY
                valueFrom: {secretKeyRef: {name: vllm-api-key, key: key}}
              - &host-ip {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - &hccl-ip {name: HCCL_IF_IP, value: $(VLLM_HOST_IP)}
              - &hccl-interface {name: HCCL_SOCKET_IFNAME, value: eth0}
              - &gloo-interface {name: GLOO_SOCKET_IFNAME, value: eth0}
            ports:
              - {name: http, containerPort: 8000}
            resources: &resources
              requests: {cpu: "64", memory: 256Gi}
              limits:
                huawei.com/Ascend910: 8
            startupProbe:
              httpGet: &health {path: "/health_generate?timeout_s=20", port: http}
              timeoutSeconds: 25
              periodSeconds: 10
              failureThreshold: 360
            readinessProbe:
              {httpGet: *health, timeoutSeconds: 25, periodSeconds: 10, failureThreshold: 1}
            livenessProbe:
              {httpGet: *health, timeoutSeconds: 25, periodSeconds: 30, failureThreshold: 4}
            lifecycle:
              preStop:
                exec: {command: [sleep, "10"]}
            volumeMounts: &mounts
              - {name: shared-memory, mountPath: /dev/shm}
              - {name: models, mountPath: /models, readOnly: true}
              - {name: card-addresses, mountPath: /etc/hccn.conf, readOnly: true}
        volumes: &volumes
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - name: card-addresses
            hostPath: {path: /etc/hccn.conf, type: File}
    workerTemplate:
      metadata:
        labels: {app: deepseek-v3, role: worker}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 150
        containers:
          - name: vllm
            image: *image
            imagePullPolicy: IfNotPresent
            args:
              - vllm
              - serve
              - /models/DeepSeek-V3-W8A8
              - --tensor-parallel-size=8
              - --data-parallel-size=2
              - --enable-expert-parallel
              - --max-model-len=32768
              - --max-num-seqs=64
              - '--speculative-config={"method": "mtp", "num_speculative_tokens": 2}'
              - --nnodes=2
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --shutdown-timeout=120
              - --headless
            env: [*host-ip, *hccl-ip, *hccl-interface, *gloo-interface]
            resources: *resources
            lifecycle:
              preStop: # The leader's last responses need these ranks.
                exec: {command: [sleep, "130"]}
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  # LeaderWorkerSet makes a Service of its own under the set's name.
  name: deepseek-v3-api
spec:
  selector: {app: deepseek-v3, role: leader}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The ranks talk on ports that take no key. A policy has no effect on pods with `hostNetwork`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deepseek-v3
spec:
  podSelector:
    matchLabels: {app: deepseek-v3}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: deepseek-v3}
    - from:
        - podSelector:
            matchLabels: {vllm-client: "true"}
        - namespaceSelector:
            matchLabels: {vllm-client: "true"}
      ports:
        - {port: 8000}
