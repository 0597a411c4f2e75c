apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailrace
spec:
  replicas: 1
  progressDeadlineSeconds: 1800  # A first download can take longer than the default.
  selector:
    matchLabels:
      app.kubernetes.io/name: tailrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tailrace
    spec:
      # The preStop pause, --shutdown_grace, and time for the engine to stop.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: tailrace
          image: tailrace:local
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --grpc_port=8001
            - --shutdown_grace=30
          # The container does not start until this Secret exists:
          #   kubectl create secret generic tailrace --from-literal=api-key="$(openssl rand -hex 32)"
          env:
            - name: TAILRACE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: tailrace
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          # The server is live while it loads, so this waits only for the process.
          startupProbe:
            httpGet:
              path: /v2/health/live
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /v2/health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet:
              path: /v2/health/ready
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          lifecycle:
            # SIGTERM refuses new work at once, so the Service must stop sending it first.
            preStop:
              exec:
                command: [sleep, "5"]
          # The limits set the number of threads and the size of the KV pool.
          resources:
            requests:
              cpu: "4"
              memory: 4Gi
            limits:
              cpu: "4"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: tailrace
spec:
  selector:
    app.kubernetes.io/name: tailrace
  ports:
    - name: http
      port: 8000
      targetPort: http
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
