apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          env:
            # Fails at start-up, and does not fall back to the CPU, if the card cannot be used.
            - name: TOKENWIRE_DEVICE
              value: cuda
          resources:
            requests:
              cpu: "4"
              memory: 24Gi
              # The downloaded model. A pod that uses more than it asked for is evicted first.
              ephemeral-storage: 30Gi
            limits:
              memory: 24Gi
              nvidia.com/gpu: "1"
