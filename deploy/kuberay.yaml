# A Ray cluster with Moorage beside its head, from the image of deploy/Dockerfile.
# The pod templates, the Service and the ConfigMap pass a real API server. It has never been run by the KubeRay operator.
#
#   kubectl create secret generic moorage --from-env-file=secrets.env
#
# secrets.env holds MOORAGE_API_KEY, MOORAGE_ADMIN_TOKEN, HF_TOKEN, RAY_AUTH_TOKEN and RAY_AUTH_MODE=token.
apiVersion: v1
kind: ConfigMap
metadata: {name: moorage}
data:
  moorage.yaml: |
    models:
      llama:
        model: meta-llama/Llama-3.1-405B-Instruct
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: moorage}
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {num-gpus: "0"}
    template:
      metadata:
        labels: {app: moorage-head}
      spec:
        # A Ray client must see its node's raylet, and share its sockets and its object store.
        shareProcessNamespace: true
        terminationGracePeriodSeconds: 330
        containers:
        - name: ray-head
          image: moorage
          envFrom: [{secretRef: {name: moorage}}]
          resources:
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts:
          - {name: ray, mountPath: /tmp/ray}
          - {name: shm, mountPath: /dev/shm}
        - name: moorage
          image: moorage
          args: [serve, /etc/moorage/moorage.yaml, --host, 0.0.0.0, --ray, "127.0.0.1:6379", --wait-for-nodes, "3"]
          envFrom: [{secretRef: {name: moorage}}]
          ports: [{name: http, containerPort: 8000}]
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 15
          resources:
            limits: {cpu: "2", memory: 2Gi}
          volumeMounts:
          - {name: ray, mountPath: /tmp/ray}
          - {name: shm, mountPath: /dev/shm}
          - {name: config, mountPath: /etc/moorage}
        volumes:
        - {name: ray, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: config, configMap: {name: moorage}}
  workerGroupSpecs:
  - groupName: gpu
    replicas: 2
    minReplicas: 2
    maxReplicas: 2
    rayStartParams: {}
    template:
      spec:
        containers:
        - name: ray-worker
          image: moorage
          envFrom: [{secretRef: {name: moorage}}]
          resources:
            limits: {nvidia.com/gpu: "8", cpu: "64", memory: 512Gi}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
        volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
# The head has no readiness probe on /ready: the workers join through it, before any model can be ready.
apiVersion: v1
kind: Service
metadata: {name: moorage}
spec:
  selector: {app: moorage-head}
  ports: [{name: http, port: 8000, targetPort: http}]
