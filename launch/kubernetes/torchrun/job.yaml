# A trainer image with ddpwatch installed, which restarts the ranks in place. Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # the number of nodes, as are parallelism and PET_NNODES
  parallelism: 2
  # Pods fail together, so a budget for each means the same at any size.
  backoffLimitPerIndex: 2
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # Preempted or drained.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # Bad usage would recur, and so would ruin (122). After 123 training has finished, and must not run again.
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [2, 122, 123]}
      # A crash, a hang or a hardware fault. Not FailJob, since a preempted pod's peers end so too.
      # Not Ignore, since a new pod may land on the same broken node for ever.
      - action: Count
        onExitCodes: {containerName: trainer, operator: In, values: [1, 75, 124]}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: trainer
    spec:
      subdomain: train
      restartPolicy: Never # as podFailurePolicy requires
      terminationGracePeriodSeconds: 60 # more than the 30 s that the ranks have to save
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: trainer
          command: [ddpwatch, torchrun]
          args: [train.py]
          env:
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: K8S_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - {name: PET_MASTER_ADDR, value: "$(JOB_NAME)-0.$(JOB_NAME)"}
            - {name: PET_MASTER_PORT, value: "29500"}
            - {name: PET_MAX_RESTARTS, value: "3"}
            - {name: DDPWATCH_METRICS, value: "0.0.0.0:9400"}
            - {name: DDPWATCH_DIR, value: /var/lib/ddpwatch}
            - name: DDPWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: ddpwatch, key: token}
          # No liveness probe: it would end healthy training for a fault in the watchdog.
          ports:
            - {name: metrics, containerPort: 9400, protocol: TCP}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: runs, mountPath: /var/lib/ddpwatch}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: runs, emptyDir: {}} # use a PersistentVolumeClaim to keep incidents beyond the pod
