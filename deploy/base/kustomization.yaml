apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      app.kubernetes.io/name: tokenwire
    includeSelectors: true
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
# Its name carries a hash, so a change to the file rolls the pods.
configMapGenerator:
  - name: tokenwire
    files:
      - tokenwire.toml
