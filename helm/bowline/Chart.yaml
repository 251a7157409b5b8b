apiVersion: v2
name: bowline
description: A CSI driver that makes real block volumes out of any directory
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [csi, storage]
