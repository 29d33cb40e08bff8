# The sidecar Job, with its rescues on a volume, so that a pod which replaces a preempted one goes on.
# Make the claim `ddpwatch` yourself. With several pods, it must be ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: train}
      spec:
        template:
          spec:
            initContainers:
              - name: install-probe # listed so that it stays first
              - name: ddpwatch
                env: [{name: DDPWATCH_RESCUE, value: /var/lib/ddpwatch/rescue}]
            containers:
              - name: trainer
                volumeMounts: [{name: runs, mountPath: /var/lib/ddpwatch}]
            volumes:
              - {name: runs, emptyDir: null, persistentVolumeClaim: {claimName: ddpwatch}}
