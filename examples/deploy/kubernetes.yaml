# An elastic job on up to four pods, of eight GPUs each. It needs the Dockerfile's image in your registry, a
# ReadWriteMany volume called braid-work with the data and a job.toml, and a secret:
#
#   kubectl create secret generic braid --from-literal=token="$(openssl rand -hex 32)"
#
# It needs Kubernetes 1.31 or later.
apiVersion: v1
kind: Service
metadata:
  name: braid
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: braid
---
apiVersion: batch/v1
kind: Job
metadata:
  name: braid
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # Training is complete once any pod succeeds. A pod that started later would find no job to join.
  successPolicy:
    rules: [{ succeededCount: 1 }]
  backoffLimit: 100
  podFailurePolicy:
    rules:
      # Bad input, or no plan fits.
      - action: FailJob
        onExitCodes: { operator: In, values: [2, 3] }
  template:
    spec:
      subdomain: braid
      restartPolicy: Never
      # On SIGTERM, a pod hands its checkpoints over before it leaves.
      terminationGracePeriodSeconds: 120
      containers:
        - name: braid
          image: YOUR-REGISTRY/braid
          workingDir: /work
          command: [braid, launch, -n, "8", --master-addr, braid-0.braid, --node-rank, $(INDEX)]
          args: [--min-nodes, "1", --max-nodes, "4", train, job.toml]
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: BRAID_JOB_TOKEN
              valueFrom:
                secretKeyRef: { name: braid, key: token }
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: work
          persistentVolumeClaim: { claimName: braid-work }
        - name: shared-memory
          emptyDir: { medium: Memory }
