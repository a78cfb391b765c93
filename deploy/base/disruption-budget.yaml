apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenwire
