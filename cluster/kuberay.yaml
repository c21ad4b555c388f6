# Kubernetes, with the KubeRay operator 1.6 or later. Fill in each REPLACE, then:
#
#   kubectl apply --filename cluster/kuberay.yaml
#
# The claim milbench-shared must exist, be ReadWriteMany, and be writable by user 1000.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: milbench
spec:
  entrypoint: milbench run /shared/study.yaml --address auto
  shutdownAfterJobFinishes: true
  # After any failure, KubeRay makes a new cluster, where the study resumes. So a lost head costs
  # little. A study that is refused, or ends with failed slides or runs, is also tried twice more.
  backoffLimit: 2
  submitterPodTemplate:
    metadata:
      labels: &ours { app: milbench }
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image REPLACE/milbench:latest # built from cluster/Dockerfile
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: { mode: token }
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: { num-cpus: "0", disable-usage-stats: "true" }
      template:
        metadata:
          labels: *ours
        spec:
          containers:
            - name: head
              image: *image
              resources:
                limits: { cpu: "4", memory: 16Gi }
              volumeMounts:
                - &shared_mount { name: shared, mountPath: /shared }
                - name: node-types
                  mountPath: /home/milbench/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - &shared
              name: shared
              persistentVolumeClaim: { claimName: milbench-shared }
            - name: node-types
              configMap: { name: milbench-node-types }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: *ours
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: { cpu: "14", memory: 48Gi, nvidia.com/gpu: "1" }
                volumeMounts: [*shared_mount]
            volumes: [*shared]
---
# Tells milbench which workers can be started. Keep it in step with workerGroupSpecs.
# While this file is in its home, Ray's head also leaves cloud metadata services alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: milbench-node-types
data:
  ray_bootstrap_config.yaml: |
    max_workers: 8
    available_node_types:
      gpu: {max_workers: 8, resources: {CPU: 14, GPU: 1, memory: 36000000000}}
---
# The operator follows the job through the dashboard, so here that cannot be on loopback.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: milbench
spec:
  podSelector:
    matchLabels: { app: milbench }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: milbench }
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: { app.kubernetes.io/component: kuberay-operator }
      ports: [{ port: 8265 }]
