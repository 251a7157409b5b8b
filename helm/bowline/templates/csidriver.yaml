apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: bowline.csi
  labels: {{- include "bowline.labels" . | nindent 4 }}
spec:
  attachRequired: {{ .Values.attach.enabled }}
  # The default policy skips fsGroup on a volume whose class names no filesystem.
  fsGroupPolicy: File
  seLinuxMount: true
  storageCapacity: true
  volumeLifecycleModes: [Persistent]
