# Two gateways, in a namespace of their own, since they hold the providers' keys. Change the image and the routes, and
# make the secret that ../../gateway.md describes.
apiVersion: v1
kind: Namespace
metadata:
  name: fleetcontrol-gateway
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, namespace: fleetcontrol-gateway}
data:
  FLEETCONTROL_URL: https://control.example.com
  FLEETCONTROL_STATE_DIR: /data/gateway
  FLEETCONTROL_ROUTE_OPENAI: openai+https://api.openai.com
  FLEETCONTROL_ROUTE_ANTHROPIC: anthropic+https://api.anthropic.com
---
# Not a Deployment: a gateway that crashes must come back with its state folder, to answer for its row and its work.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: gateway, namespace: fleetcontrol-gateway}
spec:
  replicas: 2
  serviceName: gateway
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      # They would add variables that can be taken for settings.
      enableServiceLinks: false
      # The preStop hook, the drain, and then the last calls to providers and the server.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: fleetcontrol:0.1.0
          command: [fleetcontrol, gateway, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8100}
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secrets}
          # Not /healthz: with the server down, every gateway would leave the service, and requests would fail and not wait.
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until the service has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          # No limit on CPU: a stop is a burst, and must not be throttled.
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway, namespace: fleetcontrol-gateway}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: gateway}
---
apiVersion: v1
kind: Service
metadata: {name: gateway, namespace: fleetcontrol-gateway}
spec:
  selector: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 80, targetPort: http}
