apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenwire
spec:
  maxUnavailable: 1
  # Or pods that never become ready would block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenwire
