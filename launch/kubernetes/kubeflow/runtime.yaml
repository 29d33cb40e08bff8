# For Kubeflow Trainer 2. A TrainJob names this runtime, and gives its own image and command.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-ddpwatch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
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
                spec:
                  restartPolicy: Never # OnFailure would sum the restarts of all pods
                  shareProcessNamespace: true
                  terminationGracePeriodSeconds: 60
                  securityContext:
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
                    # Trainer gives PET_* to `node` alone, so the node count comes from the ranks.
                    - name: ddpwatch
                      image: ddpwatch
                      restartPolicy: Always
                      args: [sidecar, /ddpwatch]
                      env:
                        - name: JOB_NAME
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                        - {name: DDPWATCH_STORE, value: "$(JOB_NAME)-node-0-0.$(JOB_NAME):29637"}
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
                    - name: node
                      image: trainer
                      env:
                        - {name: DDPWATCH_ATTEMPT, valueFrom: *attempt}
                        - {name: PYTHONPATH, value: /ddpwatch}
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      volumeMounts:
                        - {name: probe, mountPath: /ddpwatch}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - {name: probe, emptyDir: {medium: Memory}}
                    - {name: shm, emptyDir: {medium: Memory}}
                    - {name: runs, emptyDir: {}}
