image:
  repository: localhost/bowline
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The directories that hold volumes, by name. Each has:
#   path        where it is on the node
#   reserve     space that volumes leave free, as bytes or a percentage
#   overcommit  as node.overcommit, for this pool alone and on any filesystem
#   mountPoint  whether path must be the top of a mounted filesystem
#   keepDeleted how long a deleted volume can be brought back, from 1s to 366d; it keeps its space meanwhile
#   shared      whether path is one directory (NFS, CephFS, GlusterFS) that several nodes have mounted
#   nfs         in place of path, an export for the driver to mount and share: {server, export, options}
# /var/lib/bowline is taken to be on the root disk: it need not be a mount point, and 20% is reserved so
# that thick volumes never cause disk-pressure evictions. Any other path must be one, and reserves 256Mi.
pools:
  default:
    path: /var/lib/bowline

# Nodes that have other pools, by the value of their nodeSetLabel. For example:
#   nvme:
#     pools:
#       default: {path: /mnt/nvme}
nodeSets: {}
nodeSetLabel: bowline.csi/set

attach:
  # False skips Kubernetes' attach step, and so up to 10 s of each pod's start. Choose it at install:
  # Kubernetes does not let it change on an existing CSIDriver.
  enabled: true

mobility:
  # Adds the class bowline-follow, whose volumes move when their node is drained, and lets the controller label nodes,
  # watch pods and run a guard pod on each node that has such volumes. It needs attach.
  enabled: false

# Set a class to null to leave it out. One with no pool parameter needs a pool called default.
storageClasses:
  bowline:
    default: false
    reclaimPolicy: Delete
    volumeBindingMode: WaitForFirstConsumer
    parameters: {}
    mountOptions: []

snapshots:
  # auto: if the cluster has the snapshot CRDs when the chart is installed or upgraded.
  enabled: auto
  className: bowline
  deletionPolicy: Delete
  # How long a volume may stay frozen while it is copied, up to 1h.
  maxFreeze: 10s
  # Changed-block tracking for backup tools. It needs the SnapshotMetadataService CRD.
  metadata:
    enabled: false
    # A certificate for bowline-snapshot-metadata.NAMESPACE.svc, and the PEM of its CA.
    tlsSecret: bowline-snapshot-metadata-tls
    caCert: ""

tls:
  # generated: a job makes the two Secrets if they are absent.
  # certManager: cert-manager issues and renews them, from a CA of the chart's own.
  # existing: you supply them, each with ca.crt, tls.crt and tls.key, as `bowline certs` writes them.
  source: generated
  controllerSecret: bowline-controller-tls
  nodeSecret: bowline-node-tls

health:
  # How often every volume is looked at, for Events on its claim.
  interval: 1m
  # Evicts a pod whose filesystem has shut down, if something would replace it. It lets the controller list and evict pods.
  evictPods: false

metrics:
  enabled: false
  port: 9809
  # These two need the Prometheus operator.
  serviceMonitor: false
  rules: false
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false
  # For all three, such as the one that your Prometheus selects by.
  labels: {}

networkPolicy:
  enabled: true

log:
  format: text
  level: info

controller:
  replicas: 1
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

node:
  # Kubelet's --root-dir. k0s: /var/lib/k0s/kubelet. MicroK8s: /var/snap/microk8s/common/var/lib/kubelet.
  kubeletDir: /var/lib/kubelet
  # The cgroup that holds all pods, if it is not /sys/fs/cgroup/kubepods.slice or /sys/fs/cgroup/kubepods.
  podCgroup: ""
  peerPort: 7443
  maxVolumes: 1024
  # How many times its space a pool on ext4 or xfs may promise to thin volumes, from 1 to 1000000. On any other
  # filesystem they are promised no more than is there, unless the pool sets its own overcommit.
  overcommit: 10
  # The most that a node sends to others in a second, such as 100Mi. 0 is no limit.
  transferLimit: 0
  # How many volumes may be moving to a node at once.
  maxMoves: 2
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations:
    - operator: Exists
  # No memory limit: e2fsck on a large volume needs a great deal, and would be killed again at each retry.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

sidecars:
  # Their own defaults, 5 calls a second and 10 workers, would set the pace of any burst.
  apiQps: 200
  apiBurst: 400
  workers: 100
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  images:
    provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
    attacher: registry.k8s.io/sig-storage/csi-attacher:v4.13.1
    resizer: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
    snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
    snapshotMetadata: registry.k8s.io/sig-storage/csi-snapshot-metadata:v1.1.0
    registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
