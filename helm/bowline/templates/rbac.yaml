{{- /* Only the controller's pod has rights. The node plugin has no token at all. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "bowline.metadata" (list . "bowline-controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bowline-controller
  labels: {{- include "bowline.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments, volumeattributesclasses], verbs: [get, list, watch]}
  {{- if .Values.attach.enabled }}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments, volumeattachments/status], verbs: [patch]}
  {{- end }}
  {{- if .Values.mobility.enabled }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.health.evictPods }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  {{- if include "bowline.hasSnapshots" . }}
  # The provisioner keeps a snapshot from being deleted while it is being restored.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
  - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [update, patch]}
  {{- end }}
  {{- if .Values.snapshots.metadata.enabled }}
  - {apiGroups: [cbt.storage.k8s.io], resources: [snapshotmetadataservices], verbs: [get]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bowline-controller
  labels: {{- include "bowline.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bowline-controller}
subjects:
  - {kind: ServiceAccount, name: bowline-controller, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "bowline.metadata" (list . "bowline-controller") | nindent 2 }}
rules:
  # The driver finds its node plugins, and keeps its notes.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
  {{- if .Values.mobility.enabled }}
  - {apiGroups: [""], resources: [podtemplates], verbs: [get], resourceNames: [bowline-guard]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, delete]}
  {{- end }}
  # The sidecars elect a leader, and publish capacity that belongs to the Deployment.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "bowline.metadata" (list . "bowline-controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bowline-controller}
subjects:
  - {kind: ServiceAccount, name: bowline-controller, namespace: {{ .Release.Namespace | quote }}}
