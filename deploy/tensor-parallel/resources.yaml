apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  template:
    spec:
      containers:
        - name: server
          env:
            # Keep it equal to the number of cards below.
            - name: TOKENWIRE_TENSOR_PARALLEL
              value: "4"
          resources:
            requests:
              cpu: "8"
              memory: 64Gi
              # A 70B model in 16 bits is a download of 140 GB.
              ephemeral-storage: 160Gi
            limits:
              memory: 64Gi
              nvidia.com/gpu: "4"
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # NCCL needs more than a container's usual 64 MB.
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
