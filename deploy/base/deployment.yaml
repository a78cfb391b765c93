apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # Callers find a new pod when an old one's connections end, which can take its whole grace period.
  minReadySeconds: 150
  progressDeadlineSeconds: 2100
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Or a Service such as tokenwire-model would set TOKENWIRE_* variables in the pod.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tokenwire
      containers:
        - name: server
          image: tokenwire
          args: [--config, /etc/tokenwire/tokenwire.toml]
          # A gated or private model needs HF_TOKEN, which this secret may hold.
          envFrom:
            - secretRef:
                name: tokenwire-hub
                optional: true
          ports:
            - name: grpc
              containerPort: 50051
            - name: health
              containerPort: 50052
            - name: http
              containerPort: 8000
          # Probes cannot use TLS or a port's name, and their default timeout of 1 s is short for a busy node.
          # This one allows half an hour to download and load.
          startupProbe:
            grpc:
              port: 50052
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc:
              port: 50052
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            grpc:
              port: 50052
              service: liveness
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/tokenwire
              readOnly: true
            - name: keys
              mountPath: /etc/tokenwire-keys
              readOnly: true
            - name: model-cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: tokenwire
        - name: keys
          secret:
            secretName: tokenwire-keys
        # Outlives a container's restart. A shared claim here would spare new pods the download too.
        # It has no sizeLimit, since a larger model would get the pod evicted in mid-download.
        - name: model-cache
          emptyDir: {}
        - name: tmp
          emptyDir:
            sizeLimit: 1Gi
