# Both Jobs at once. Most users want one: make sidecar/ or torchrun/ the base of your own overlay.
# kubeflow/ is left out, since it needs Kubeflow Trainer's resource definitions.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sidecar
  - torchrun
