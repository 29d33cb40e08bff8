apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../network
  - job.yaml
nameSuffix: -sidecar
labels:
  - pairs:
      app.kubernetes.io/instance: train-sidecar
    includeSelectors: true
