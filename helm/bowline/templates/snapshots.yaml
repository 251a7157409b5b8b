{{- if include "bowline.hasSnapshots" . }}
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .Values.snapshots.className | quote }}
  labels:
    {{- include "bowline.labels" . | nindent 4 }}
    velero.io/csi-volumesnapshot-class: "true"
driver: bowline.csi
deletionPolicy: {{ .Values.snapshots.deletionPolicy }}
parameters: {maxFreeze: {{ .Values.snapshots.maxFreeze | quote }}}
{{- if .Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1" }}
---
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: {{ .Values.snapshots.className | quote }}
  labels: {{- include "bowline.labels" . | nindent 4 }}
driver: bowline.csi
deletionPolicy: {{ .Values.snapshots.deletionPolicy }}
parameters: {maxFreeze: {{ .Values.snapshots.maxFreeze | quote }}}
{{- end }}
{{- end }}
{{- if .Values.snapshots.metadata.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "bowline.metadata" (list . "bowline-snapshot-metadata") | nindent 2 }}
spec:
  selector: {{- include "bowline.selector" "controller" | nindent 4 }}
  ports:
    - {name: grpc, port: 6443, targetPort: metadata}
---
apiVersion: cbt.storage.k8s.io/v1beta1
kind: SnapshotMetadataService
metadata:
  name: bowline.csi
  labels: {{- include "bowline.labels" . | nindent 4 }}
spec:
  address: bowline-snapshot-metadata.{{ .Release.Namespace }}.svc:6443
  audience: bowline.csi
  caCert: {{ required "snapshots.metadata.caCert must be the PEM of the CA behind tlsSecret" .Values.snapshots.metadata.caCert | b64enc }}
{{- end }}
