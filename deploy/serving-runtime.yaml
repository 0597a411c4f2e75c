apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tailrace
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: huggingface
      version: "1"
      autoSelect: false  # KServe's own runtime claims this format too.
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: tailrace:local
      args:
        - serve
        - /mnt/models
        - --served_model_name={{.Name}}
        - --host=0.0.0.0
        - --port=8080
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
        - containerPort: 8080
          protocol: TCP
      startupProbe:
        httpGet:
          path: /v2/health/live
          port: 8080
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 60
      livenessProbe:
        httpGet:
          path: /v2/health/live
          port: 8080
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 3
      resources:
        requests:
          cpu: "4"
          memory: 4Gi
        limits:
          cpu: "4"
          memory: 4Gi
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
