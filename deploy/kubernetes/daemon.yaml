# One daemon with its private Redis. Apply access.yaml first. See docs/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: spot-supervisor, namespace: spot-supervisor}
data:
  # Put your own bucket and pools here. The bucket is the record, so the pod needs no disk.
  config.yaml: |
    bucket: s3://training/spot
    bucket_options: {region: us-east-1}
    listen: 0.0.0.0:8470
    token: ${SPOT_TOKEN}
    secrets_key: ${SPOT_SECRETS_KEY}
    providers:
      kubernetes:
        namespace: spot-jobs
        service_account: spot-worker
        workload_identity: true
        pools:
          - {name: cpu, cpus: 2, memory: 4, priority_class: spot-preemptible}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: spot-supervisor, namespace: spot-supervisor}
spec:
  replicas: 1 # more need a shared `redis`
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: spot-supervisor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: spot-supervisor}
    spec:
      serviceAccountName: spot-supervisor
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: daemon
          image: spot-supervisor:0.1.0 # build deploy/Dockerfile, and push it to your registry
          args: [serve, --config, /etc/spot-supervisor/config.yaml]
          env:
            # Below the volume, whose top belongs to root and is open to all.
            - {name: SPOT_HOME, value: /var/lib/spot-supervisor/home}
          envFrom:
            - secretRef: {name: spot-supervisor} # SPOT_TOKEN, SPOT_SECRETS_KEY and any credentials
          ports:
            - {name: api, containerPort: 8470}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          startupProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 200
          livenessProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: api}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/spot-supervisor, readOnly: true}
            - {name: state, mountPath: /var/lib/spot-supervisor}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: spot-supervisor}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: spot-supervisor, namespace: spot-supervisor}
spec:
  selector: {app.kubernetes.io/name: spot-supervisor}
  ports:
    - {name: api, port: 8470, targetPort: api}
