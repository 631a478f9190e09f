# Train CartPole with two shards, four collectors and a learner. Build the `server` and `worker`
# targets of docker/Dockerfile, and put their names below. Then:
#
#   rbserver keygen keys worker --rights finish
#   kubectl create secret generic replay-server --from-file=keys/server.key --from-file=keys/clients.toml
#   kubectl create secret generic replay-client --from-file=keys/worker.key
#   kubectl apply -f cluster/kubernetes.yaml
#
# The Jobs end when the learner finishes, and the shards stay, finished. To free them, or before
# another run: kubectl delete -f cluster/kubernetes.yaml

# Gives each shard a name that outlasts its pod: replay-0.replay, and so on.
apiVersion: v1
kind: Service
metadata: { name: replay }
spec:
  clusterIP: None
  selector: { app: replay }
  ports: [{ name: rows, port: 5555 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: replay }
spec:
  serviceName: replay
  replicas: 2
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: replay } }
  template:
    metadata: { labels: { app: replay } }
    spec:
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: server
          image: rbserver-server
          command: [rbserver, serve, configs/cartpole.toml]
          args: [--dir, /tables/run, --listen, "tcp://*:5555", --keys, /keys]
          ports: [{ name: rows, containerPort: 5555 }]
          readinessProbe:
            exec: { command: [rbserver, health, /tables/run] }
            timeoutSeconds: 5
          resources: { limits: { memory: 1Gi } } # The tables count against it.
          volumeMounts:
            - { name: tables, mountPath: /tables }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        # It outlasts the container, so a server that is killed comes back with its rows.
        - { name: tables, emptyDir: { medium: Memory, sizeLimit: 256Mi } }
        - { name: keys, secret: { secretName: replay-server, defaultMode: 0440 } }
---
apiVersion: batch/v1
kind: Job
metadata: { name: collectors }
spec:
  parallelism: 4
  template:
    spec:
      restartPolicy: OnFailure
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: collector
          image: rbserver-worker
          command: [python, examples/collector.py]
          args: ["tcp://replay-0.replay:5555", "tcp://replay-1.replay:5555"]
          env: [{ name: RBSERVER_KEY, value: /key/worker.key }]
          volumeMounts: [{ name: key, mountPath: /key, readOnly: true }]
      volumes: [{ name: key, secret: { secretName: replay-client, defaultMode: 0440 } }]
---
apiVersion: batch/v1
kind: Job
metadata: { name: learner }
spec:
  template:
    spec:
      restartPolicy: OnFailure
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: learner
          image: rbserver-worker
          command: [python, examples/learner.py]
          args: ["tcp://replay-0.replay:5555", "tcp://replay-1.replay:5555"]
          env: [{ name: RBSERVER_KEY, value: /key/worker.key }]
          volumeMounts: [{ name: key, mountPath: /key, readOnly: true }]
      volumes: [{ name: key, secret: { secretName: replay-client, defaultMode: 0440 } }]
