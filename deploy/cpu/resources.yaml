apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  template:
    spec:
      containers:
        - name: server
          # Threads, the KV cache and the queue follow these limits.
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
              # The downloaded model. A pod that uses more than it asked for is evicted first.
              ephemeral-storage: 10Gi
            limits:
              cpu: "4"
              memory: 8Gi
