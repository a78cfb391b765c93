apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenwire
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tokenwire
  minReplicas: 2
  maxReplicas: 8
  # One stream already keeps every core busy, so CPU use says nothing. This needs a custom metrics adapter.
  metrics:
    - type: Pods
      pods:
        metric:
          name: tokenwire_requests_waiting
        target:
          type: AverageValue
          averageValue: "2"
  behavior:
    # A queue is empty as soon as there are enough pods, and a pod is slow to start again.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - type: Pods
          value: 1
          periodSeconds: 300
