# The torchrun Job, with its rescues on a volume, so that a pod which replaces a preempted one goes on.
# Make the claim `ddpwatch` yourself. With several pods, it must be ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../torchrun
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: train}
      spec:
        template:
          spec:
            containers:
              - name: trainer
                env: [{name: DDPWATCH_RESCUE, value: /var/lib/ddpwatch/rescue}]
            volumes:
              - {name: runs, emptyDir: null, persistentVolumeClaim: {claimName: ddpwatch}}
