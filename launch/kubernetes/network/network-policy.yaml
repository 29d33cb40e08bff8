# torch's stores have no authentication, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: trainer
  policyTypes: [Ingress]
  ingress:
    # On every port, since NCCL, gloo and the stores of later attempts choose their own.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: trainer
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
