# kubectl apply -f examples/kubernetes.yaml, as docs/guide/kubernetes.md describes.
apiVersion: apps/v1
kind: StatefulSet  # so that a pod gets its own disk tier back
metadata:
  name: kvtier
spec:
  serviceName: kvtier
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: kvtier}
  template:
    metadata:
      labels: {app: kvtier}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 160  # 5 to leave the service, 120 to drain, 20 to write pages
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: kvtier
          image: kvtier  # your build of the Dockerfile
          args:
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --host-cache=16GiB
            - --disk-cache=150GiB
            - --remote-cache=valkey://kvtier-valkey:6379
            - --drain-timeout=120
          env:
            - name: KVTIER_API_KEY
              valueFrom: {secretKeyRef: {name: kvtier, key: api-key}}
            - name: KVTIER_REMOTE_CACHE_PASSWORD
              valueFrom: {secretKeyRef: {name: kvtier, key: valkey-password}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # the port opens once the model has loaded
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # not /health: the server replaces a dead core itself, and keeps its requests
            tcpSocket: {port: http}
            periodSeconds: 20
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 32Gi, hugepages-2Mi: 16Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvtier
spec:
  selector: {app: kvtier}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvtier-valkey
spec:
  selector:
    matchLabels: {app: kvtier-valkey}
  template:
    metadata:
      labels: {app: kvtier-valkey}
    spec:
      containers:
        - name: valkey
          image: valkey/valkey:9
          args: [--requirepass, $(PASSWORD), --maxmemory, 60gb, --maxmemory-policy, allkeys-lru, --save, ""]
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: kvtier, key: valkey-password}}
          resources:
            limits: {memory: 64Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvtier-valkey
spec:
  selector: {app: kvtier-valkey}
  ports:
    - {port: 6379}
