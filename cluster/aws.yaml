# AWS: a small head that stays up, and spot GPU workers that exist only while there is work.
# Fill in each REPLACE. It needs boto3 where you run `ray up`.
#
#   ray up --disable-usage-stats cluster/aws.yaml
#   ray submit cluster/aws.yaml cluster/submit.py -- /shared/study.yaml
#   ray down cluster/aws.yaml
#
# The security group should admit SSH from you, all traffic from itself, and nothing else.
# The EFS file system holds the slides, the study and its output, and must admit that group.
cluster_name: milbench
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # spot instances cannot be stopped

auth:
  ssh_user: ubuntu

docker:
  image: REPLACE/milbench:latest # built from cluster/Dockerfile
  container_name: milbench
  run_options:
    - --volume=/shared:/shared
    - --ulimit=nofile=65536:65536
    - --env=NVIDIA_VISIBLE_DEVICES=all # Ray adds only NVIDIA's runtime, which then shows no card

initialization_commands:
  - command -v mount.nfs4 || (sudo apt-get update && sudo apt-get install --yes nfs-common)
  - >-
    mountpoint --quiet /shared || (sudo mkdir -p /shared &&
    sudo mount -t nfs4 -o nfsvers=4.1,hard,noresvport,lookupcache=positive
    REPLACE.efs.us-east-1.amazonaws.com:/ /shared)

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 4 } # of its 8, for tiling and reading
    node_config:
      InstanceType: m6i.2xlarge
      <<: &machine
        ImageId: ami-REPLACE # Ubuntu with Docker and NVIDIA's driver and container toolkit
        SecurityGroupIds: [sg-REPLACE]
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: { VolumeSize: 200, Encrypted: true }
  gpu:
    min_workers: 0
    max_workers: 8
    resources: { CPU: 16, GPU: 1 }
    node_config:
      InstanceType: g6.4xlarge
      InstanceMarketOptions: { MarketType: spot }
      <<: *machine

# The image has all that is needed. Left out, these would install Ray's own choices.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --disable-usage-stats --dashboard-host=127.0.0.1

worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379" --disable-usage-stats
