# An unchanged trainer image under plain torchrun, watched by a sidecar. Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # the number of nodes, as are parallelism and both PET_NNODES
  parallelism: 2
  # A hang fails every pod, so a budget for each means the same at any size.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # Preempted or drained.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: trainer
    spec:
      subdomain: train
      restartPolicy: Never # OnFailure would sum the restarts of all pods
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        # One user for all containers lets the sidecar read and end the ranks with no capability.
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: install-probe
          image: ddpwatch
          args: [install-probe, /ddpwatch]
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: probe, mountPath: /ddpwatch}
        - name: ddpwatch
          image: ddpwatch
          restartPolicy: Always
          args: [sidecar, /ddpwatch]
          env:
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: K8S_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: PET_NNODES, value: "2"}
            - {name: DDPWATCH_STORE, value: "$(JOB_NAME)-0.$(JOB_NAME):29637"}
            - {name: DDPWATCH_METRICS, value: "0.0.0.0:9400"}
            - {name: DDPWATCH_DIR, value: /var/lib/ddpwatch}
            - name: DDPWATCH_ATTEMPT
              valueFrom: &attempt
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-index-failure-count']
            - name: DDPWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: ddpwatch, key: token}
          ports:
            - {name: metrics, containerPort: 9400, protocol: TCP}
          # No startup or readiness probe: with either, a fault here could hold the trainer back.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 60
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 384Mi}
            limits: {memory: 1Gi}
          securityContext: *confined
          volumeMounts:
            - {name: probe, mountPath: /ddpwatch}
            - {name: runs, mountPath: /var/lib/ddpwatch}
      containers:
        - name: trainer
          image: trainer
          command: [torchrun]
          args: [train.py]
          env:
            - {name: DDPWATCH_ATTEMPT, valueFrom: *attempt}
            - {name: PYTHONPATH, value: /ddpwatch} # replaces the image's own: append that here
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - {name: PET_MASTER_ADDR, value: "$(JOB_NAME)-0.$(JOB_NAME)"}
            - {name: PET_MASTER_PORT, value: "29500"}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: probe, mountPath: /ddpwatch}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: probe, emptyDir: {medium: Memory}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: runs, emptyDir: {}} # use a PersistentVolumeClaim to keep incidents beyond the pod
