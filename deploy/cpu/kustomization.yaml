apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
# Set newName to where you have pushed the image.
images:
  - name: tokenwire
    newName: tokenwire
    newTag: cpu
patches:
  - path: resources.yaml
