# The watcher of the namespace `agents`. Change that, the image and the address, and make the secret that
# ../../endings.md describes. It runs beside the server, so that no worker can read its token.
apiVersion: v1
kind: ServiceAccount
metadata: {name: watch, namespace: fleetcontrol}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fleetcontrol-watch, namespace: agents}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: fleetcontrol-watch, namespace: agents}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fleetcontrol-watch}
subjects:
  - {kind: ServiceAccount, name: watch, namespace: fleetcontrol}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: watch, namespace: fleetcontrol}
spec:
  # Two do no harm, and one covers for the other while it is moved.
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleetcontrol, app.kubernetes.io/component: watch}
    spec:
      serviceAccountName: watch
      # They would add variables that can be taken for settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watch
          image: fleetcontrol:0.1.0
          command: [fleetcontrol, watch, kubernetes, --namespace, agents]
          env:
            - {name: FLEETCONTROL_URL, value: https://control.example.com}
            - {name: FLEETCONTROL_STATE_DIR, value: /data/watch}
            - name: FLEETCONTROL_TOKEN
              valueFrom:
                secretKeyRef: {name: watch, key: token}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /data}
      volumes:
        - {name: state, emptyDir: {}}
