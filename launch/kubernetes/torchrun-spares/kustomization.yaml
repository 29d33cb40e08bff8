# The torchrun Job with a spare: three pods, of which two train. A pod on a bad node stays there,
# idle, and keeps its GPUs, so that no other pod is given them.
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
        completions: 3 # PET_NNODES, and the spares
        parallelism: 3
        template:
          spec:
            containers:
              - name: trainer
                env:
                  - name: POD_IP
                    valueFrom:
                      fieldRef: {fieldPath: status.podIP}
                  - name: JOB_NAME
                    valueFrom:
                      fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
                  - {name: PET_RDZV_BACKEND, value: c10d}
                  - {name: PET_RDZV_ID, value: "$(JOB_NAME)"}
                  - {name: PET_RDZV_ENDPOINT, value: "$(JOB_NAME)-0.$(JOB_NAME):29400"}
                  - {name: PET_LOCAL_ADDR, value: "$(POD_IP)"}
                  - {name: PET_MAX_RESTARTS, value: "6"}
                  - {name: PET_NODE_RANK, $patch: delete}
                  - {name: PET_MASTER_ADDR, $patch: delete}
                  - {name: PET_MASTER_PORT, $patch: delete}
