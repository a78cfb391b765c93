apiVersion: v1
kind: Service
metadata:
  name: tokenwire
spec:
  # Headless: a cluster IP would balance connections, and gRPC sends every call over one.
  clusterIP: None
  ports:
    - name: grpc
      port: 50051
      appProtocol: grpc
    - name: http
      port: 8000
