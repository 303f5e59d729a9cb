# Two servers on a PostgreSQL database of yours. Change the image and the host, and make the two secrets that
# ../../deploying.md describes.
apiVersion: v1
kind: Namespace
metadata:
  name: fleetcontrol
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, namespace: fleetcontrol}
data:
  FLEETCONTROL_PUBLIC_URL: https://control.example.com
  FLEETCONTROL_LOG_FORMAT: json
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: fleetcontrol, namespace: fleetcontrol}
# Only the Kubernetes fence back end needs the token.
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: server, namespace: fleetcontrol}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: server}
    spec:
      serviceAccountName: fleetcontrol
      # They would add variables that can be taken for settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: server}
      containers:
        - name: server
          image: fleetcontrol:0.1.0
          command: [fleetcontrol, serve, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secrets}
          # Named, so that a pod does not start without them. Each would make a database and a key of its own.
          env:
            - name: DATABASE_URL
              valueFrom: {secretKeyRef: {name: secrets, key: DATABASE_URL}}
            - name: FLEETCONTROL_SECRET_KEY
              valueFrom: {secretKeyRef: {name: secrets, key: FLEETCONTROL_SECRET_KEY}}
          # Half an hour, for a long migration.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /healthz: restarting mends no database, and the back-off would outlast the outage by minutes.
          livenessProbe:
            tcpSocket: {port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until the ingress has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          # No limit on CPU: a halt is a burst, and must not be throttled.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: server, namespace: fleetcontrol}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: server}
---
apiVersion: v1
kind: Service
metadata: {name: server, namespace: fleetcontrol}
spec:
  selector: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# The controller must allow a request more than 30 seconds, cache nothing, and have room for every worker's connections.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: server, namespace: fleetcontrol}
spec:
  tls:
    - {hosts: [control.example.com], secretName: tls}
  rules:
    - host: control.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: server, port: {name: http}}
