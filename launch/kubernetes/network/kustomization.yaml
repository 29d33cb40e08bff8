# What each Job needs beside it. Its overlay adds a label that narrows the selectors to its own pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service.yaml
  - network-policy.yaml
configurations:
  - subdomain.kustomizeconfig
