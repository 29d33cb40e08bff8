# Gives pod N of the Job the name JOB-N.JOB. It must be named as the Job is.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the pods meet before they are ready
  selector:
    app.kubernetes.io/component: trainer
