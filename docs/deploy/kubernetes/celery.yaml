# Optional, after server.yaml: Celery takes the sweep, deliveries and fences off the servers. Add REDIS_URL to the secret.
# It has no probes, since the servers sweep whenever it does not.
apiVersion: apps/v1
kind: Deployment
metadata: {name: celery, namespace: fleetcontrol}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: celery}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: celery}
    spec:
      serviceAccountName: fleetcontrol
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: fleetcontrol:0.1.0
          command: [celery, --quiet, -A, fleetcontrol, worker]
          envFrom: &settings
            - configMapRef: {name: settings}
            - secretRef: {name: secrets}
          env: &required
            - name: DATABASE_URL
              valueFrom: {secretKeyRef: {name: secrets, key: DATABASE_URL}}
            - name: REDIS_URL
              valueFrom: {secretKeyRef: {name: secrets, key: REDIS_URL}}
            - name: FLEETCONTROL_SECRET_KEY
              valueFrom: {secretKeyRef: {name: secrets, key: FLEETCONTROL_SECRET_KEY}}
          resources: &resources
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
        - name: beat
          image: fleetcontrol:0.1.0
          command: [celery, --quiet, -A, fleetcontrol, beat]
          envFrom: *settings
          env: *required
          resources: *resources
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
